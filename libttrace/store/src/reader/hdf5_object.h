#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "hdf5_bytes.h"

// Reads the part of HDF5's file format that libhdf5 writes for us: that of its release 1.8, with a
// checksum on every structure. The library itself crashes or spins on some damaged files, follows
// links to other files, and loads plugins that a file names. All here throws `Failure`.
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

  /// A group lists a few links itself, and more in a heap that a tree indexes.
  std::vector<Link> links;
  std::uint64_t heap = kNoAddress;
  std::uint64_t tree = kNoAddress;

  std::string type;  ///< A dataset's, still encoded.
  std::uint64_t elements = 0;
  std::optional<Extent> values;

  [[nodiscard]] std::uint64_t attribute(const std::string& name) const;
};

[[nodiscard]] Object read_root(Source& source);
[[nodiscard]] Object read_object(Source& source, std::uint64_t address);
[[nodiscard]] Link parse_link(Cursor in);

[[nodiscard]] std::vector<Link> read_links(Source& source, const Object& group);

}  // namespace ttrace::hdf5
