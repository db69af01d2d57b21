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

/// One rank's step, mapped into memory. Opening checks the tables, `verify` the values.
/// Thread-safe once open.
class TraceFile {
 public:
  explicit TraceFile(std::filesystem::path path);

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  [[nodiscard]] const Header& header() const { return header_; }
  [[nodiscard]] const std::vector<Call>& calls() const { return calls_; }
  [[nodiscard]] const std::vector<Record>& records() const { return records_; }
  /// Changes whenever any table or value does.
  [[nodiscard]] std::uint64_t digest() const { return digest_; }

  /// The record's stored values. They live as long as this file or a copy of it.
  [[nodiscard]] Values values(const Record& record) const {
    return {mapping_.get() + record.offset, record.dtype};
  }

  /// Throws `Error` if any tensor fails its checksum.
  void verify() const;

 private:
  std::filesystem::path path_;
  Header header_;
  std::vector<Call> calls_;
  std::vector<Record> records_;
  std::uint64_t digest_ = 0;
  std::shared_ptr<const std::byte> mapping_;
};

}  // namespace ttrace
