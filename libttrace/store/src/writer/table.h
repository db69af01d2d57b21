#pragma once

#include <hdf5.h>

#include <cstdint>
#include <string>
#include <vector>

namespace ttrace::hdf5 {

/// Builds a dataset of rows whose named fields are 64-bit integers or UTF-8 text.
class TableWriter {
 public:
  explicit TableWriter(std::size_t rows) : rows_(rows) {}

  /// Adds a column with the value of `field(item)` for each item.
  template <typename Items, typename Field>
  TableWriter& column(const char* name, const Items& items, Field field) {
    Column& column = columns_.emplace_back(Column{.name = name});
    constexpr bool kNumber = std::is_integral_v<std::decay_t<decltype(field(*items.begin()))>>;
    column.is_text = !kNumber;
    for (const auto& item : items) {
      if constexpr (kNumber) {
        column.numbers.push_back(static_cast<std::int64_t>(field(item)));
      } else {
        column.texts.emplace_back(field(item));
      }
    }
    return *this;
  }

  /// Throws `Failure`, or `Error` for a table that is past the limits.
  void write(hid_t file, const char* name) const;

 private:
  struct Column {
    const char* name;
    bool is_text = false;
    std::vector<std::int64_t> numbers;
    std::vector<std::string> texts;
  };

  std::size_t rows_;
  std::vector<Column> columns_;
};

}  // namespace ttrace::hdf5
