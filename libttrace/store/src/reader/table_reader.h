#pragma once

#include <string>
#include <vector>

#include "hdf5_object.h"

namespace ttrace::hdf5 {

/// What a `TableWriter` wrote, read whole and checked against its checksum. Throws `Failure`.
class Table {
 public:
  /// One field of every row. It lives as long as its table.
  class Column {
   public:
    [[nodiscard]] std::string_view text(std::size_t row) const;
    [[nodiscard]] std::int64_t number(std::size_t row) const;
    /// A number that must fit an `int`.
    [[nodiscard]] int small(std::size_t row) const;

   private:
    friend class Table;

    [[nodiscard]] std::string_view cell(std::size_t row) const;

    const Table* table_ = nullptr;
    std::string name_;
    std::size_t offset_ = 0;
    std::size_t size_ = 0;
    bool is_text_ = false;
  };

  Table(Source& source, const Link& link);
  Table(const Table&) = delete;
  Table& operator=(const Table&) = delete;

  [[nodiscard]] std::size_t rows() const { return rows_; }
  [[nodiscard]] std::uint64_t digest() const { return digest_; }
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
  std::vector<Column> columns_;
  std::string bytes_;
};

}  // namespace ttrace::hdf5
