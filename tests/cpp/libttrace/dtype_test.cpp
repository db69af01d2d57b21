#include "ttrace/dtype.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "instruction_sets.h"
#include "number_oracle.h"
#include "random.h"
#include "ttrace/difference.h"

namespace ttrace::test {
namespace {

constexpr std::array kSmallFloats = {DType::f16, DType::bf16, DType::e4m3, DType::e5m2};

using Widen = OnInstructionSet;
INSTANTIATE_TEST_SUITE_P(, Widen, instruction_sets(), instruction_set_name);

TEST_P(Widen, DecodesEveryBitPatternOfTheSmallFloats) {
  for (const DType dtype : kSmallFloats) {
    std::vector<double> all(std::size_t{1} << (8 * size_of(dtype)));
    std::vector<std::byte> bytes(all.size() * size_of(dtype));
    for (unsigned bits = 0; bits < all.size(); ++bits) {
      std::memcpy(&bytes[bits * size_of(dtype)], &bits, size_of(dtype));
    }
    // In two parts, neither of which fills its last vector.
    const Values values{bytes.data(), dtype};
    widen(values.at(77), std::span(all).subspan(77));
    widen(values, std::span(all).first(77));
    for (unsigned bits = 0; bits < all.size(); ++bits) {
      const double got = all[bits];
      const double want = value_of_bits(dtype, bits);
      const bool same = std::isnan(want) ? std::isnan(got)
                                         : got == want && std::signbit(got) == std::signbit(want);
      ASSERT_TRUE(same) << to_string(dtype) << " " << bits << ": " << got << " for " << want;
    }
  }
}

TEST_P(Widen, KeepsTheExtremesOfIntegersAndWideFloats) {
  const std::vector<std::pair<DType, std::vector<double>>> cases = {
      {DType::i64, {-0x1p63, 0x1p53 - 1}},
      {DType::i32, {-0x1p31, 0x1p31 - 1}},
      {DType::i16, {-32768, 32767}},
      {DType::i8, {-128, 127}},
      {DType::u8, {0, 255}},
      {DType::boolean, {0, 1}},
      {DType::f32, {0x1p-149, -0x1p127}},
      {DType::tf32, {1 + 0x1p-23, -3}},
      {DType::f64, {0x1p-1074, -1e308}}};
  for (const auto& [dtype, numbers] : cases) {
    std::vector<double> got(numbers.size());
    widen(encode(dtype, numbers).values(), got);
    EXPECT_EQ(got, numbers) << to_string(dtype);
  }
}

TEST(RoundTo, PicksTheNearerNeighbourAndTheEvenOneOnATie) {
  for (const DType dtype : kSmallFloats) {
    const auto& table = magnitudes(dtype);
    for (std::size_t bits = 0; bits + 1 < table.size(); ++bits) {
      for (const double sign : {1.0, -1.0}) {
        const double inner = sign * table[bits];
        const double outer = sign * table[bits + 1];
        const double tie = (inner + outer) / 2;
        const bool right = round_to(dtype, inner) == inner && round_to(dtype, outer) == outer &&
                           round_to(dtype, std::nextafter(tie, inner)) == inner &&
                           round_to(dtype, std::nextafter(tie, outer)) == outer &&
                           round_to(dtype, tie) == (bits % 2 == 0 ? inner : outer);
        ASSERT_TRUE(right) << to_string(dtype) << " between " << inner << " and " << outer;
      }
    }
  }
}

TEST(RoundTo, AgreesWithTheProcessorOnFloat32DownToSubnormals) {
  Random random(1);
  for (int i = 0; i < 10000; ++i) {
    const int exponent = random.between(-155, 126);
    const double value = std::ldexp(random.real(), exponent);
    ASSERT_EQ(round_to(DType::f32, value), static_cast<double>(static_cast<float>(value)));
    ASSERT_EQ(round_to(DType::f64, value), value);
  }
}

TEST(RoundTo, LeavesNonFiniteValuesAlone) {
  EXPECT_EQ(round_to(DType::bf16, -HUGE_VAL), -HUGE_VAL);
  EXPECT_TRUE(std::isnan(round_to(DType::e4m3, std::nan(""))));
}

TEST(DTypes, ConstantsAreThoseOfItsBitPatterns) {
  for (const DType dtype : kSmallFloats) {
    SCOPED_TRACE(to_string(dtype));
    const auto& table = magnitudes(dtype);
    EXPECT_EQ(smallest_subnormal(dtype), table[1]);
    EXPECT_EQ(largest(dtype), table.back());
    EXPECT_EQ(epsilon(dtype), *std::ranges::upper_bound(table, 1.0) - 1);
  }
  EXPECT_EQ(epsilon(DType::tf32), 0x1p-10);
  EXPECT_EQ(epsilon(DType::i64), 0);
}

TEST(DTypes, TheCoarserOfTwoHasFewerFractionBits) {
  EXPECT_EQ(coarser(DType::f16, DType::bf16), DType::bf16);
  EXPECT_EQ(coarser(DType::e5m2, DType::e4m3), DType::e5m2);
  EXPECT_EQ(coarser(DType::i64, DType::f64), DType::f64);
}

TEST(DTypes, GoesByTheNameThatTorchUses) {
  for (const char* name : {"float64", "float32", "float16", "bfloat16", "float8_e4m3fn",
                           "float8_e5m2", "int64", "int32", "int16", "int8", "uint8", "bool"}) {
    EXPECT_EQ(to_string(parse_dtype(name).value()), name);
  }
  EXPECT_EQ(parse_dtype("bfloat16"), DType::bf16);
  EXPECT_FALSE(parse_dtype("float8_e4m3fnuz"));
}

}  // namespace
}  // namespace ttrace::test
