#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

namespace ttrace {

/// `tf32` names a precision of arithmetic and is stored as `f32`.
enum class DType : std::uint8_t {
  f64,
  f32,
  tf32,
  f16,
  bf16,
  e4m3,
  e5m2,
  i64,
  i32,
  i16,
  i8,
  u8,
  boolean
};

/// The name that torch uses, such as "bfloat16".
[[nodiscard]] std::string_view to_string(DType dtype);
[[nodiscard]] std::optional<DType> parse_dtype(std::string_view name);
[[nodiscard]] std::size_t size_of(DType dtype);
[[nodiscard]] bool is_floating(DType dtype);

/// The gap between 1 and the next number; 0 for integers.
[[nodiscard]] double epsilon(DType dtype);
/// The smallest subnormal number; 0 for integers.
[[nodiscard]] double smallest_subnormal(DType dtype);
/// The largest finite number of a floating-point dtype.
[[nodiscard]] double largest(DType dtype);
/// The one with the larger epsilon.
[[nodiscard]] DType coarser(DType a, DType b);

/// The relative difference between two runs' results of an FP8 matmul, when each run quantizes
/// both operands with its own scales. One rounding's RMS is 0.21 epsilon. The operands are
/// E4M3, but for the gradient in the backward pass, which is E5M2.
[[nodiscard]] constexpr double fp8_product_error(bool backward) { return backward ? 0.083 : 0.053; }

/// The nearest number of a floating-point dtype, ties to even. Overflow is not modelled.
[[nodiscard]] double round_to(DType dtype, double value);

/// A view of contiguous elements, which need not be aligned.
struct Values {
  const std::byte* data = nullptr;
  DType dtype = DType::f32;

  [[nodiscard]] Values at(std::int64_t index) const {
    return {data + (index * static_cast<std::int64_t>(size_of(dtype))), dtype};
  }
};

/// Rounds the values to a dtype, which must not be FP8, and returns their bytes.
[[nodiscard]] std::vector<std::byte> narrow(std::span<const double> values, DType dtype);

}  // namespace ttrace
