#pragma once

#include <string>
#include <vector>

#include "hdf5_object.h"

namespace ttrace::hdf5 {

/// A compound dataset, read whole and checked against its checksum. Throws `Failure`.
class Table {
 public:
  /// One field of every row. It lives as long as its table.
  struct Column {
    const Table* table = nullptr;
    std::string name;
    std::size_t offset = 0;
    std::size_t size = 0;
    bool is_text = false;

    [[nodiscard]] std::string_view text(std::size_t row) const;
    [[nodiscard]] std::int64_t number(std::size_t row) const;
    /// Fails if the number does not fit.
    [[nodiscard]] int int32(std::size_t row) const;
  };

  Table(Source& source, const Link& link);
  Table(const Table&) = delete;
  Table& operator=(const Table&) = delete;

  [[nodiscard]] std::size_t rows() const { return rows_; }
  [[nodiscard]] std::uint64_t digest() const { return digest_; }
  /// Whether a checksum also guards the names and offsets of its columns.
  [[nodiscard]] bool checksummed() const { return checksummed_; }
  [[nodiscard]] const Column* find(std::string_view name, bool is_text) const;
  [[nodiscard]] const Column& numbers(std::string_view name) const { return column(name, false); }
  [[nodiscard]] const Column& texts(std::string_view name) const { return column(name, true); }

 private:
  void read_columns(Cursor type);
  [[nodiscard]] const Column& column(std::string_view name, bool is_text) const;
  [[noreturn]] void fail(std::string_view how) const;

  std::string name_;
  std::size_t rows_ = 0;
  std::size_t row_size_ = 0;
  std::uint64_t digest_ = 0;
  bool checksummed_ = false;
  std::vector<Column> columns_;
  std::string bytes_;
};

}  // namespace ttrace::hdf5
