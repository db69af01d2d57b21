#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>
#include <span>
#include <tuple>

#include "ttrace/record.h"

namespace ttrace {

/// Records with equal keys have equal values, whatever their shapes. These are stored once.
using ValuesKey = std::tuple<std::uint64_t, DType, std::int64_t>;

[[nodiscard]] inline ValuesKey values_key(const Record& record) {
  return {record.checksum, record.dtype, record.bytes()};
}

/// A `FileWriter` for values that come piece by piece, and that its caller hashes.
/// For one thread at a time; all failures throw `Error`.
class PieceWriter {
 public:
  explicit PieceWriter(const std::filesystem::path& path);
  PieceWriter(const PieceWriter&) = delete;
  PieceWriter& operator=(const PieceWriter&) = delete;
  /// Without `commit`, the temporary file is emptied, and stays as the mark of an unfinished step.
  ~PieceWriter();

  /// Whether values with the record's key have been listed.
  [[nodiscard]] bool has_values(const Record& record) const;
  /// Writes the record's bytes from `offset` on, in order. An offset of 0 begins a new tensor.
  void write(const Record& record, std::int64_t offset, std::span<const std::byte> piece);
  /// Adds the record, with its checksum, to the index. Unless its values are missing or have been
  /// listed before, they are those just written.
  void list(Record record);
  void commit(const Header& header, std::span<const Call> calls);

  /// Spends an idle moment on making later writes quicker. False if there is no more to do.
  bool prepare() noexcept;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace ttrace
