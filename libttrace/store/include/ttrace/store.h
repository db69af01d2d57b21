#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>
#include <span>
#include <vector>

#include "ttrace/checksum.h"
#include "ttrace/record.h"

namespace ttrace {

/// The version of the files that this build writes, and the newest that it reads.
inline constexpr int kTraceFormat = 1;

/// Writes one HDF5 file under a temporary name, and gives it its real name only when it is whole.
/// It never replaces a file. For one thread at a time; all failures throw `Error`.
class FileWriter {
 public:
  explicit FileWriter(const std::filesystem::path& path);
  FileWriter(const FileWriter&) = delete;
  FileWriter& operator=(const FileWriter&) = delete;
  /// Without `commit`, the temporary file stays as the mark of an unfinished step.
  ~FileWriter();

  /// `values` holds `record.bytes()` bytes in row-major order.
  void add(Record record, const std::byte* values);
  void commit(const Header& header, std::span<const Call> calls);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace ttrace
