#include "ttrace/dtype.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

namespace ttrace {
namespace {

std::uint64_t encode(double value, DType dtype) {
  if (!is_floating(dtype)) return static_cast<std::uint64_t>(std::llround(value));
  if (dtype == DType::f64) return std::bit_cast<std::uint64_t>(value);
  const double rounded = round_to(dtype, value);
  const auto single = std::bit_cast<std::uint32_t>(static_cast<float>(rounded));
  if (dtype != DType::f16) return dtype == DType::bf16 ? single >> 16U : single;
  const double size = std::abs(rounded);
  const std::uint32_t sign = single >> 31U << 15U;
  if (!(size <= largest(dtype))) return sign | (std::isnan(size) ? 0x7e00U : 0x7c00U);
  // Scaled so, an FP32 number has FP16's exponent, and is subnormal when that is.
  return sign | (std::bit_cast<std::uint32_t>(static_cast<float>(std::ldexp(size, -112))) >> 13U);
}

}  // namespace

std::optional<DType> parse_dtype(std::string_view name) {
  const auto* found = std::ranges::find(kDTypeInfos, name, &DTypeInfo::name);
  if (found == kDTypeInfos.end()) return std::nullopt;
  return static_cast<DType>(found - kDTypeInfos.begin());
}

double epsilon(DType dtype) {
  return is_floating(dtype) ? std::ldexp(1.0, -dtype_info(dtype).mantissa) : 0.0;
}

double smallest_subnormal(DType dtype) {
  return std::ldexp(epsilon(dtype), dtype_info(dtype).min_exponent);
}

DType coarser(DType a, DType b) { return epsilon(b) > epsilon(a) ? b : a; }

double round_to(DType dtype, double value) {
  if (!is_floating(dtype) || !std::isfinite(value) || value == 0) return value;
  const DTypeInfo& f = dtype_info(dtype);
  const int last_bit = std::max(std::ilogb(value), f.min_exponent) - f.mantissa;
  return std::ldexp(std::nearbyint(std::ldexp(value, -last_bit)), last_bit);
}

std::vector<std::byte> narrow(std::span<const double> values, DType dtype) {
  const std::size_t size = size_of(dtype);
  std::vector<std::byte> bytes(values.size() * size);
  for (std::size_t i = 0; i < values.size(); ++i) {
    const std::uint64_t bits = encode(values[i], dtype);
    std::memcpy(&bytes[i * size], &bits, size);
  }
  return bytes;
}

}  // namespace ttrace
