#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>
#include <span>
#include <tuple>

#include "ttrace/checksum.h"
#include "ttrace/record.h"

namespace ttrace {

/// The version of the step files that this build writes, and the newest that it reads.
inline constexpr int kTraceFormat = 2;
/// `run.json` and the calibrations have a version of their own.
inline constexpr int kJsonFormat = 1;

/// Records with equal keys have equal values, whatever their shapes, and these are stored once.
using ValuesKey = std::tuple<std::uint64_t, DType, std::int64_t>;
[[nodiscard]] inline ValuesKey values_key(const Record& record) {
  return {record.checksum, record.dtype, record.bytes()};
}

/// Writes one HDF5 file under a temporary name, and gives it its real name only when it is whole.
/// It never replaces a file. For one thread at a time; all failures throw `Error`.
class FileWriter {
 public:
  explicit FileWriter(const std::filesystem::path& path);
  FileWriter(const FileWriter&) = delete;
  FileWriter& operator=(const FileWriter&) = delete;
  /// Without `commit`, an empty temporary file stays behind, to show that the step is unfinished.
  ~FileWriter();

  /// `values` holds `record.bytes()` bytes in row-major order.
  void add(Record record, const std::byte* values);
  /// `add` in two steps, for a caller that streams and hashes the values itself. Pieces come in
  /// order, and an `offset` of 0 begins a new tensor.
  void write_piece(const Record& record, std::int64_t offset, std::span<const std::byte> piece);
  /// The record's values are those just written, unless they are missing or already in the file.
  void add_to_index(Record record);
  void commit(const Header& header, std::span<const Call> calls);

  /// For idle moments: allocates page cache for later writes. False if there is no more to do.
  bool prepare() noexcept;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace ttrace
