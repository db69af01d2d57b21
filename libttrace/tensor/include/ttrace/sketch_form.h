#pragma once

#include <cstdint>
#include <string>

#include "ttrace/dtype.h"
#include "ttrace/id.h"
#include "ttrace/layout.h"

// What a sketch holds, and where. docs/how-it-works/sketches.md gives the reasons.
namespace ttrace {

/// A row's *fold* has this many sums: each of the elements that lie this far apart.
inline constexpr int kFoldLength = 8;

/// How a shard was sketched. False if it is stored whole.
struct SketchForm {
  std::uint8_t row_dims = 0;  ///< How many of the last dims make up a row.
  std::uint8_t width = 0;     ///< The numbers for each row: its fold, or one projection of that.
  std::uint16_t samples = 0;  ///< How many elements are kept as they are.
  /// What all but the samples were rounded to first, as a master weight is to its weight's dtype.
  DType rounded = DType::f64;

  explicit operator bool() const { return width > 0; }
  friend bool operator==(const SketchForm&, const SketchForm&) = default;
};

/// The form for a shard of which `stored` elements are at hand. False if it is better kept whole.
[[nodiscard]] SketchForm choose_sketch(const TensorId& id, DType dtype, const Shape& shape,
                                       std::int64_t stored);

/// Whether the dtype's lowest number and minus infinity are a mask here, which counts as zero.
[[nodiscard]] constexpr bool may_hold_masks(Role role) {
  return role == Role::input || role == Role::output || role == Role::buffer;
}

/// A row's factor in the sums of the columns. A parameter's rows alternate, because those of a
/// gradient often add up to zero. An activation's cannot, as its rows come in any order.
[[nodiscard]] constexpr double row_sign(Role role, std::int64_t row) {
  return is_activation(role) || row % 2 == 0 ? 1 : -1;
}

/// The parts of a stored sketch. They lie in this order: the samples, the numbers, and a byte for
/// each row's norm. The numbers are those of the rows, of the blocks and their fold, the sum and
/// the norm.
struct SketchExtent {
  SketchExtent(SketchForm sketch, DType dtype, const Shape& shape, Slice range);

  SketchForm form;
  DType sample_dtype;
  DType number_dtype;
  std::int64_t row_length = 1;
  Slice rows;  ///< Those of the shard that the range touches.

  [[nodiscard]] std::int64_t row_numbers() const { return rows.size() * form.width; }
  [[nodiscard]] std::int64_t blocks() const { return (row_length + kFoldLength - 1) / kFoldLength; }
  [[nodiscard]] std::int64_t numbers() const { return row_numbers() + blocks() + kFoldLength + 2; }
  [[nodiscard]] std::int64_t numbers_offset() const {
    return form.samples * static_cast<std::int64_t>(size_of(sample_dtype));
  }
  [[nodiscard]] std::int64_t norms_offset() const {
    return numbers_offset() + (numbers() * static_cast<std::int64_t>(size_of(number_dtype)));
  }
  [[nodiscard]] std::int64_t bytes() const { return norms_offset() + rows.size(); }
};

/// The bytes that a shard's range takes in a trace, sketched or whole.
[[nodiscard]] inline std::int64_t stored_bytes(SketchForm form, DType dtype, const Shape& shape,
                                               Slice range) {
  return form ? SketchExtent(form, dtype, shape, range).bytes()
              : range.size() * static_cast<std::int64_t>(size_of(dtype));
}

/// As in "1 8 256 bfloat16", without the dtype if nothing was rounded. Empty for a whole shard.
[[nodiscard]] std::string to_string(SketchForm form);
/// The inverse. Throws `Error`.
[[nodiscard]] SketchForm parse_sketch_form(std::string_view text);

}  // namespace ttrace
