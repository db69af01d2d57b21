#include "ttrace/difference.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cfloat>
#include <cmath>

#include "instruction_sets.h"
#include "number_oracle.h"
#include "random.h"

namespace ttrace::test {
namespace {

constexpr std::array kWideRange = {DType::f64, DType::f32, DType::bf16};
constexpr std::array kWithInfinity = {DType::f64, DType::f32, DType::bf16, DType::f16, DType::e5m2};
/// Longer than two of the kernel's blocks, and no multiple of any vector's width.
constexpr std::size_t kLong = 2083;

std::vector<double> noise(Random& random, std::size_t count, double magnitude) {
  std::vector<double> numbers(count);
  for (double& number : numbers) number = magnitude * random.real();
  return numbers;
}

std::vector<double> nudged(Random& random, std::vector<double> numbers, double share) {
  for (double& number : numbers) number *= 1 + (share * random.real());
  return numbers;
}

Sums kernel(const Encoded& reference, const Encoded& candidate, double scale = 1) {
  return difference(reference.values(), candidate.values(), std::ssize(reference.numbers), scale);
}

/// Checks the sums to five digits against those of the elements that are finite on both sides.
void expect_sums(const Sums& got, const Encoded& reference, const Encoded& candidate,
                 double scale = 1) {
  SCOPED_TRACE(testing::Message() << reference.numbers.size() << " of "
                                  << to_string(reference.dtype) << " and "
                                  << to_string(candidate.dtype));
  long double dd = 0;
  long double dr = 0;
  long double rr = 0;
  for (std::size_t i = 0; i < reference.numbers.size(); ++i) {
    const long double r = reference.numbers[i];
    const long double d = (static_cast<long double>(scale) * candidate.numbers[i]) - r;
    if (!std::isfinite(d)) continue;
    dd += d * d;
    dr += d * r;
    rr += r * r;
  }
  EXPECT_NEAR(got.dd, dd, 1e-5 * dd);
  EXPECT_NEAR(got.dr, dr, 1e-5 * std::sqrt(dd * rr));
  EXPECT_NEAR(got.rr, rr, 1e-5 * rr);
}

using Difference = OnInstructionSet;
INSTANTIATE_TEST_SUITE_P(, Difference, instruction_sets(), instruction_set_name);

TEST_P(Difference, AgreesWithAScalarSumForEveryPairOfFormats) {
  Random random(1);
  const auto numbers = noise(random, kLong, 100);
  const auto others = nudged(random, numbers, 0.1);
  std::vector<Encoded> references;
  std::vector<Encoded> candidates;
  for (int dtype = 0; dtype <= static_cast<int>(DType::boolean); ++dtype) {
    references.push_back(encode(static_cast<DType>(dtype), numbers));
    candidates.push_back(encode(static_cast<DType>(dtype), others));
  }
  for (const Encoded& r : references) {
    for (const Encoded& c : candidates) {
      for (const double scale : {1.0, 0.7}) expect_sums(kernel(r, c, scale), r, c, scale);
    }
  }
}

TEST_P(Difference, CountsEachElementOnceAtAnyLengthAndAlignment) {
  Random random(2);
  for (const int count : {0, 1, 3, 7, 8, 15, 16, 17, 33, 63, 1023, 1024, 1025, 1040, 2047}) {
    for (const DType dtype : {DType::f64, DType::f32, DType::bf16, DType::e4m3, DType::i8}) {
      Encoded r = encode(dtype, noise(random, count + 2, 100));
      Encoded c = encode(dtype, noise(random, count + 2, 100));
      const Sums sums = difference(r.values().at(1), c.values().at(1), count);
      r.numbers.front() = r.numbers.back() = c.numbers.front() = c.numbers.back() = 0;
      expect_sums(sums, r, c);
    }
  }
}

TEST_P(Difference, KeepsItsDigitsWhereSquaresLeaveTheRangeOfFloat32) {
  Random random(3);
  for (int power = -30; power <= 30; ++power) {
    SCOPED_TRACE(power);
    const auto numbers = noise(random, 259, std::pow(10.0, power));
    for (const DType ours : kWideRange) {
      const Encoded r = encode(ours, numbers);
      for (const DType theirs : kWideRange) {
        const Encoded c = encode(theirs, nudged(random, numbers, 1e-6));
        expect_sums(kernel(r, c), r, c);
      }
    }
  }
}

TEST_P(Difference, KeepsTheNormOfAReferenceThatIsFarSmallerThanTheCandidate) {
  Random random(4);
  const Encoded r = encode(DType::f32, noise(random, 1024, 1e-30));
  const Encoded c = encode(DType::f32, noise(random, 1024, 1));
  expect_sums(kernel(r, c), r, c);
}

TEST_P(Difference, ScalesTheCandidate) {
  Random random(5);
  const auto numbers = noise(random, kLong, 1);
  for (const double scale : {0.5, 3.0, 1.0 / 3, 0x1p-16}) {
    for (const DType dtype : kWithInfinity) {
      const Encoded r = encode(DType::f32, numbers);
      const Encoded c = encode(dtype, nudged(random, numbers, 0.1));
      expect_sums(kernel(r, c, scale), r, c, scale);
    }
  }
}

TEST_P(Difference, AddsNoRoundOffOfItsOwnWithAScale) {
  Random random(8);
  for (const double scale : {1.0 / 3, 1e-7 / 7, 1e15 / 7, -0.1}) {
    for (const double magnitude : {1e-22, 1.0}) {
      const Encoded c = encode(DType::f32, noise(random, 300, magnitude));
      auto products = c.numbers;
      for (double& product : products) product *= scale;
      const Encoded r = encode(DType::f32, products);  // All that differs is this one rounding.
      expect_sums(kernel(r, c, scale), r, c, scale);
    }
  }
}

TEST_P(Difference, KeepsItsDigitsWhereTheMagnitudeChangesFromBlockToBlock) {
  Random random(9);
  for (const double before : {0.0, 1e-30, 1e-12, 1.0, 1e30}) {
    for (const double after : {0.0, 1e-30, 1e-12, 1.0, 1e30}) {
      auto numbers = noise(random, 1024, before);
      std::ranges::copy(noise(random, 64, after), std::back_inserter(numbers));
      const Encoded r = encode(DType::f32, numbers);
      const Encoded c = encode(DType::f32, nudged(random, numbers, 1e-6));
      expect_sums(kernel(r, c), r, c);
    }
  }
}

TEST_P(Difference, SeesOneTinyChangeAmongEqualValues) {
  std::vector<double> numbers(64, 1);
  numbers[9] = 0;
  const Encoded r = encode(DType::bf16, numbers);
  numbers[9] = 1e-30;
  const Encoded c = encode(DType::bf16, numbers);
  expect_sums(kernel(r, c), r, c);
}

TEST_P(Difference, CountsNonFiniteElementsUnlessBothSidesHaveTheSame) {
  struct Case {
    double reference;
    double candidate;
    int counted;
  };
  const double nan = std::nan("");
  const std::vector<Case> cases = {{nan, 1, 1},
                                   {1, nan, 1},
                                   {HUGE_VAL, 1, 1},
                                   {1, -HUGE_VAL, 1},
                                   {nan, HUGE_VAL, 1},
                                   {HUGE_VAL, -HUGE_VAL, 1},
                                   {nan, nan, 0},
                                   {HUGE_VAL, HUGE_VAL, 0},
                                   {-HUGE_VAL, -HUGE_VAL, 0}};
  Random random(6);
  for (const Case& special : cases) {
    SCOPED_TRACE(testing::Message() << special.reference << " against " << special.candidate);
    auto numbers = noise(random, 1059, 1);
    auto others = nudged(random, numbers, 0.1);
    for (const std::size_t at : {517, 1058}) {
      numbers[at] = special.reference;
      others[at] = special.candidate;
    }
    for (const DType ours : kWithInfinity) {
      const Encoded r = encode(ours, numbers);
      for (const DType theirs : kWithInfinity) {
        const Encoded c = encode(theirs, others);
        EXPECT_EQ(kernel(r, c).non_finite, 2 * special.counted);
        expect_sums(kernel(r, c), r, c);
      }
    }
  }
}

/// Ones, but for the lowest number of the format at one place.
Encoded masked(DType dtype, std::size_t at) {
  std::vector<double> numbers(67, 1);
  numbers[at] = dtype == DType::f64 ? -DBL_MAX : -FLT_MAX;
  return encode(dtype, numbers);
}

TEST_P(Difference, TakesTheLowestNumberOfEachFormatForTheSameMask) {
  std::vector<double> infinite(67, 1);
  infinite[5] = -HUGE_VAL;
  for (const DType ours : {DType::f64, DType::f32, DType::bf16, DType::f16}) {
    for (const Encoded& c : {masked(DType::f32, 5), masked(DType::bf16, 5), masked(DType::f16, 5),
                             encode(DType::f32, infinite)}) {
      const Sums sums = kernel(masked(ours, 5), c);
      EXPECT_EQ(sums.non_finite, 0);
      EXPECT_EQ(sums.dd, 0);
      EXPECT_EQ(sums.rr, 66);
    }
  }
}

TEST_P(Difference, SeesAMaskOnOneSideWhateverTheOtherFormatAndTheScale) {
  const std::vector<double> ones(67, 1);
  for (const DType dtype : {DType::f64, DType::f32, DType::bf16, DType::f16}) {
    for (const DType other : {DType::f32, DType::f16, DType::e4m3, DType::i8}) {
      for (const double scale : {1.0, 1e-9}) {
        EXPECT_EQ(kernel(masked(dtype, 66), encode(other, ones), scale).non_finite, 1);
        EXPECT_EQ(kernel(encode(other, ones), masked(dtype, 5), scale).non_finite, 1);
      }
    }
  }
}

TEST_P(Difference, CountsTheNaNOfE4M3AndTakesItsLowestNumberForAValue) {
  std::vector<double> numbers(67, -448);
  const Encoded r = encode(DType::e4m3, numbers);
  EXPECT_EQ(kernel(r, r).rr, 67 * 448 * 448);
  numbers[20] = std::nan("");
  EXPECT_EQ(kernel(r, encode(DType::e4m3, numbers)).non_finite, 1);
}

TEST_P(Difference, SeesAMaskInTheWrongPlace) {
  for (const DType dtype : {DType::f32, DType::bf16, DType::f16}) {
    EXPECT_EQ(kernel(masked(DType::f32, 5), masked(dtype, 6)).non_finite, 2) << to_string(dtype);
  }
}

TEST_P(Difference, TellsNeighbouringIntegersApartBeyondTheReachOfDoubles) {
  const std::int64_t ours = (1LL << 60) + 1;
  const std::int64_t theirs = 1LL << 60;
  const auto view = [](const std::int64_t& value) {
    return Values{reinterpret_cast<const std::byte*>(&value), DType::i64};
  };
  EXPECT_GT(difference(view(ours), view(theirs), 1).dd, 0);
  EXPECT_EQ(difference(view(ours), view(ours), 1).dd, 0);
}

TEST_P(Difference, OfWidenedPartsAddsUpToThatOfTheWhole) {
  Random random(7);
  const Encoded r = encode(DType::f64, noise(random, 100, 1));
  Encoded c = encode(DType::f64, noise(random, 100, 1));
  c.numbers[70] = HUGE_VAL;
  Sums sums = difference(std::span(r.numbers).first(37), std::span(c.numbers).first(37));
  sums += difference(std::span(r.numbers).subspan(37), std::span(c.numbers).subspan(37));
  expect_sums(sums, r, c);
  EXPECT_EQ(sums.non_finite, 1);
}

}  // namespace
}  // namespace ttrace::test
