#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <limits>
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

struct DTypeInfo {
  std::string_view name;
  std::size_t size;
  int mantissa = 0;  // Stored fraction bits; 0 marks an integer.
  int min_exponent = 0;
  double largest = 0;
};

/// In the order of `DType`.
inline constexpr std::array<DTypeInfo, 13> kDTypeInfos = {{
    {"float64", 8, 52, -1022, std::numeric_limits<double>::max()},
    {"float32", 4, 23, -126, std::numeric_limits<float>::max()},
    {"tensorfloat32", 4, 10, -126, std::numeric_limits<float>::max()},
    {"float16", 2, 10, -14, 65504},
    {"bfloat16", 2, 7, -126, 0x1.fep127},
    {"float8_e4m3fn", 1, 3, -6, 448},
    {"float8_e5m2", 1, 2, -14, 57344},
    {"int64", 8},
    {"int32", 4},
    {"int16", 2},
    {"int8", 1},
    {"uint8", 1},
    {"bool", 1},
}};

constexpr const DTypeInfo& dtype_info(DType dtype) {
  return kDTypeInfos.at(static_cast<std::size_t>(dtype));
}

/// TF32 is stored as FP32, and bool as a byte.
constexpr DType stored_as(DType dtype) {
  if (dtype == DType::tf32) return DType::f32;
  return dtype == DType::boolean ? DType::u8 : dtype;
}

/// The name that torch uses, such as "bfloat16".
[[nodiscard]] constexpr std::string_view to_string(DType dtype) { return dtype_info(dtype).name; }
[[nodiscard]] std::optional<DType> parse_dtype(std::string_view name);
[[nodiscard]] constexpr std::size_t size_of(DType dtype) { return dtype_info(dtype).size; }
[[nodiscard]] constexpr bool is_floating(DType dtype) { return dtype_info(dtype).mantissa > 0; }

/// The gap between 1 and the next number; 0 for integers.
[[nodiscard]] double epsilon(DType dtype);
/// The smallest subnormal number; 0 for integers.
[[nodiscard]] double smallest_subnormal(DType dtype);
/// The largest finite number of a floating-point dtype.
[[nodiscard]] constexpr double largest(DType dtype) { return dtype_info(dtype).largest; }
/// The one with the larger epsilon.
[[nodiscard]] DType coarser(DType a, DType b);
[[nodiscard]] inline DType finer(DType a, DType b) { return coarser(a, b) == a ? b : a; }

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
