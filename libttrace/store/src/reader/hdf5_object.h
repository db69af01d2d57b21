#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "hdf5_bytes.h"

// Reads two subsets of HDF5's file format: that of release 1.8, which ttrace writes, with a
// checksum on every structure; and the superblock and groups of the original format, which
// `h5repack` writes. libhdf5 is not used because it crashes on some damaged files, and opens files
// several times more slowly. All here throws `Failure`.
namespace ttrace::hdf5 {

/// A name in a group. Only links to an object of the same file are read.
struct Link {
  std::string name;
  std::uint64_t address = 0;
};

struct Extent {
  std::uint64_t address = kNoAddress;
  std::uint64_t size = 0;
};

/// A group or a dataset.
struct Object {
  std::map<std::string, std::uint64_t> attributes;  ///< Those that are one integer.

  bool checksummed = true;  ///< False for a header in the original format.

  /// A group lists a few links itself, and more in a heap that a B-tree indexes.
  std::vector<Link> links;
  std::uint64_t heap = kNoAddress;
  std::uint64_t tree = kNoAddress;
  bool symbol_table = false;  ///< Whether the heap and the tree are those of the original format.

  std::string type;  ///< A dataset's, still encoded.
  std::uint64_t elements = 0;
  std::optional<Extent> values;

  [[nodiscard]] std::uint64_t attribute(const std::string& name) const;
};

[[nodiscard]] Object read_root(Source& source);
[[nodiscard]] Object read_object(Source& source, std::uint64_t address);
[[nodiscard]] Link parse_link(Cursor in);
[[noreturn]] void refuse_link(std::string_view name);
[[nodiscard]] std::vector<Link> read_links(Source& source, const Object& group);

}  // namespace ttrace::hdf5
