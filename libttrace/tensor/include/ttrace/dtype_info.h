#pragma once

#include <array>
#include <limits>

#include "ttrace/dtype.h"

namespace ttrace {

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

}  // namespace ttrace
