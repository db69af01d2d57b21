#pragma once

#include <concepts>
#include <string>
#include <variant>
#include <vector>

#include "ttrace/id.h"
#include "ttrace/layout.h"

namespace ttrace {

/// Something that a comparison has observed, as data: why a finding holds, why a tensor was
/// skipped, or what a note says. report/src/sentences.cpp has the words for each kind.
///
///     Evidence{"all-zeros", {{"tensor", id}, {"ranks", ranks}}}
struct Evidence {
  struct Field;

  std::string_view kind;  ///< A literal.
  std::vector<Field> fields;
};

struct Evidence::Field {
  /// A `std::vector<int>` is a list of ranks. Text is a name, such as a module's, and no prose.
  using Value =
      std::variant<bool, std::int64_t, double, std::string, TensorId, Shape, std::vector<int>,
                   std::vector<double>, std::vector<std::string>, std::vector<Evidence>>;

  template <typename T>
  Field(std::string_view field_name, T given) : name(field_name) {
    if constexpr (std::integral<T> && !std::same_as<T, bool>) {
      value = static_cast<std::int64_t>(given);
    } else if constexpr (std::is_enum_v<T>) {
      value = std::string(to_string(given));
    } else if constexpr (std::same_as<T, Evidence>) {
      value = std::vector<Evidence>{std::move(given)};
    } else {
      value = std::move(given);
    }
  }

  std::string_view name;  ///< A literal.
  Value value;
};

}  // namespace ttrace
