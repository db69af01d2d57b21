#include "table.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>
#include <span>

#include "hdf5_handle.h"
#include "ttrace/checksum.h"
#include "ttrace/limits.h"

namespace ttrace::hdf5 {

void TableWriter::write(hid_t file, const char* name) const {
  std::vector<std::size_t> widths;
  std::size_t row_size = 0;
  for (const Column& column : columns_) {
    std::size_t width = column.is_text ? 1 : sizeof(std::int64_t);
    for (const auto& text : column.texts) width = std::max(width, text.size());
    row_size += widths.emplace_back(width);
  }

  if (rows_ > kMostRows || rows_ * row_size > kLargestTable) {
    throw Error(
        fmt::format("the table '{}' has {} rows of {} bytes, past the limit of {} rows or {} GiB",
                    name, rows_, row_size, kMostRows, kLargestTable >> 30),
        {}, "capture less, with include=, exclude= or level=");
  }

  const Handle type(H5Tcreate(H5T_COMPOUND, row_size));
  std::vector<char> bytes(rows_ * row_size);
  std::size_t offset = 0;
  for (std::size_t i = 0; i < columns_.size(); ++i) {
    const Column& column = columns_[i];
    const Handle member(H5Tcopy(column.is_text ? H5T_C_S1 : H5T_STD_I64LE));
    if (column.is_text) {
      check(H5Tset_size(member, widths[i]));
      check(H5Tset_strpad(member, H5T_STR_NULLPAD));
      check(H5Tset_cset(member, H5T_CSET_UTF8));
    }
    check(H5Tinsert(type, column.name, offset, member));
    for (std::size_t row = 0; row < rows_; ++row) {
      char* cell = &bytes[(row * row_size) + offset];
      if (column.is_text) {
        std::ranges::copy(column.texts[row], cell);
      } else {
        std::memcpy(cell, &column.numbers[row], sizeof(std::int64_t));
      }
    }
    offset += widths[i];
  }

  const hsize_t rows = rows_;
  const Handle space(H5Screate_simple(1, &rows, nullptr));
  Handle dataset(H5Dcreate2(file, name, type, space, H5P_DEFAULT, H5P_DEFAULT, H5P_DEFAULT));
  if (rows > 0) check(H5Dwrite(dataset, type, H5S_ALL, H5S_ALL, H5P_DEFAULT, bytes.data()));
  write_attribute(dataset, "xxh3", checksum(std::as_bytes(std::span(bytes))));
  dataset.close();
}

}  // namespace ttrace::hdf5
