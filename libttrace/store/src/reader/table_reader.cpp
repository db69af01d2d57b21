#include "table_reader.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>
#include <span>
#include <utility>

#include "ttrace/checksum.h"
#include "ttrace/limits.h"

namespace ttrace::hdf5 {
namespace {

/// The classes of HDF5's types.
constexpr std::uint64_t kIntegerClass = 0;
constexpr std::uint64_t kTextClass = 3;
constexpr std::uint64_t kCompoundClass = 6;
constexpr std::uint64_t kMaxColumns = 64;

}  // namespace

Table::Table(Source& source, const Link& link) : name_(link.name) {
  const Object dataset = read_object(source, link.address);
  if (!dataset.values) fail("is no dataset");
  read_columns(Cursor(dataset.type));
  rows_ = dataset.elements;
  if (rows_ > kMaxRows || rows_ * row_size_ > kMaxTableBytes) {
    fail(fmt::format("has {} rows of {} bytes, past the limit of {} rows or {} GiB", rows_,
                     row_size_, kMaxRows, kMaxTableBytes >> 30));
  }
  checksummed_ = dataset.checksummed;
  if (rows_ * row_size_ != dataset.values->size) fail("is not as large as its rows");
  if (rows_ > 0) bytes_ = source.read(dataset.values->address, dataset.values->size);
  digest_ = checksum(std::as_bytes(std::span(bytes_)));
  if (digest_ != dataset.attribute("xxh3")) fail("fails its checksum");
}

void Table::read_columns(Cursor type) {
  const auto kind = type.number(1);
  const auto count = type.number(3);
  if ((kind & 15) != kCompoundClass || kind >> 4 < 3 || count > kMaxColumns)
    fail("has no columns that ttrace wrote");
  row_size_ = type.number(4);
  for (std::uint64_t i = 0; i < count; ++i) {
    Column& column = columns_.emplace_back();
    column.table = this;
    column.name = type.text();
    column.offset = type.number(field_size(row_size_));
    const auto of_class = type.number(1) & 15;
    const bool big_endian = (type.number(3) & 1) != 0;
    column.size = type.number(4);
    column.is_text = of_class == kTextClass;
    const bool plain = column.is_text ? column.size <= kMaxFactBytes
                                      : of_class == kIntegerClass && !big_endian &&
                                            column.size == sizeof(std::int64_t);
    if (!plain || column.offset + column.size > row_size_) fail("has an unknown type of column");
    type.take(column.is_text ? 0 : 4);  // Which of an integer's bits count.
  }
}

void Table::fail(std::string_view how) const {
  throw Failure(fmt::format("the table '{}' {}", name_, how));
}

const Table::Column* Table::find(std::string_view name, bool is_text) const {
  const auto found = std::ranges::find(columns_, name, &Column::name);
  return found == columns_.end() || found->is_text != is_text ? nullptr : &*found;
}

const Table::Column& Table::column(std::string_view name, bool is_text) const {
  const Column* found = find(name, is_text);
  if (found == nullptr) fail(fmt::format("lacks the column '{}'", name));
  return *found;
}

std::string_view Table::Column::text(std::size_t row) const {
  const auto padded =
      std::string_view(table->bytes_).substr((row * table->row_size_) + offset, size);
  return padded.substr(0, padded.find('\0'));
}

std::int64_t Table::Column::number(std::size_t row) const {
  std::int64_t value = 0;
  std::memcpy(&value, &table->bytes_[(row * table->row_size_) + offset], sizeof(value));
  return value;
}

int Table::Column::int32(std::size_t row) const {
  const auto value = number(row);
  if (!std::in_range<int>(value))
    table->fail(fmt::format("has {} as the {} of row {}", value, name, row));
  return static_cast<int>(value);
}

}  // namespace ttrace::hdf5
