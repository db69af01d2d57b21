#include "number_oracle.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <map>

namespace ttrace::test {
namespace {

struct BitFields {
  unsigned exponent;
  unsigned fraction;
};

BitFields fields_of(DType dtype) {
  switch (dtype) {
    case DType::f16: return {5, 10};
    case DType::bf16: return {8, 7};
    case DType::e4m3: return {4, 3};
    default: return {5, 2};
  }
}

unsigned bits_near(DType dtype, double number) {
  const auto [exponent, fraction] = fields_of(dtype);
  const unsigned sign_bit = 1U << (exponent + fraction);
  if (std::isnan(number)) return sign_bit - 1;
  const auto& table = magnitudes(dtype);
  const auto below = std::ranges::upper_bound(table, std::abs(number)) - table.begin() - 1;
  return static_cast<unsigned>(below) + (std::isinf(number) ? 1 : 0) + (number < 0 ? sign_bit : 0);
}

template <typename Stored>
double append(std::vector<std::byte>& bytes, Stored value) {
  const auto* first = reinterpret_cast<const std::byte*>(&value);
  bytes.insert(bytes.end(), first, first + sizeof(Stored));
  return static_cast<double>(value);
}

double append_as(DType dtype, std::vector<std::byte>& bytes, double number) {
  // A narrow integer wraps around, which is defined only for a cast from another integer.
  const auto whole = [&] { return static_cast<std::int64_t>(number); };
  switch (dtype) {
    case DType::f64: return append(bytes, number);
    case DType::f32:
    case DType::tf32: return append(bytes, static_cast<float>(number));
    case DType::i64: return append(bytes, whole());
    case DType::i32: return append(bytes, static_cast<std::int32_t>(whole()));
    case DType::i16: return append(bytes, static_cast<std::int16_t>(whole()));
    case DType::i8: return append(bytes, static_cast<std::int8_t>(whole()));
    case DType::u8: return append(bytes, static_cast<std::uint8_t>(std::abs(whole())));
    case DType::boolean: return append(bytes, number > 0);
    default: break;
  }
  const unsigned bits = bits_near(dtype, number);
  append(bytes, static_cast<std::uint8_t>(bits));
  if (dtype == DType::f16 || dtype == DType::bf16) {
    append(bytes, static_cast<std::uint8_t>(bits >> 8U));
  }
  return value_of_bits(dtype, bits);
}

}  // namespace

double value_of_bits(DType dtype, unsigned bits) {
  const BitFields fields = fields_of(dtype);
  const unsigned fractions = 1U << fields.fraction;
  const unsigned exponents = 1U << fields.exponent;
  const unsigned fraction = bits % fractions;
  const unsigned exponent = bits / fractions % exponents;
  const double sign = bits / fractions / exponents == 0 ? 1 : -1;
  if (exponent == exponents - 1) {
    if (dtype != DType::e4m3) return fraction == 0 ? sign * HUGE_VAL : std::nan("");
    if (fraction == fractions - 1) return std::nan("");
  }
  const double bias = (exponents / 2.0) - 1;
  const double part = static_cast<double>(fraction) / fractions;
  return sign *
         (exponent == 0 ? part * std::exp2(1 - bias) : (1 + part) * std::exp2(exponent - bias));
}

const std::vector<double>& magnitudes(DType dtype) {
  static std::map<DType, std::vector<double>> tables;
  auto& table = tables[dtype];
  if (!table.empty()) return table;
  for (unsigned bits = 0; std::isfinite(value_of_bits(dtype, bits)); ++bits) {
    table.push_back(value_of_bits(dtype, bits));
  }
  return table;
}

Encoded encode(DType dtype, const std::vector<double>& numbers) {
  Encoded encoded{dtype};
  for (const double number : numbers) {
    encoded.numbers.push_back(append_as(dtype, encoded.bytes, number));
  }
  return encoded;
}

}  // namespace ttrace::test
