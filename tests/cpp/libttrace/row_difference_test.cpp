#include "ttrace/row_difference.h"

#include <gtest/gtest.h>

#include <cfloat>
#include <cmath>
#include <deque>

#include "instruction_sets.h"
#include "number_oracle.h"
#include "random.h"

namespace ttrace::test {
namespace {

using RowDifference = OnInstructionSet;
INSTANTIATE_TEST_SUITE_P(, RowDifference, instruction_sets(), instruction_set_name);

constexpr std::array kEveryFormat = {
    DType::f64, DType::f32, DType::tf32, DType::f16, DType::bf16, DType::e4m3,   DType::e5m2,
    DType::i64, DType::i32, DType::i16,  DType::i8,  DType::u8,   DType::boolean};

/// Operands that own their values, and their sums worked out element by element.
struct RowCase {
  std::deque<Encoded> tensors;
  std::vector<Addend> reference;
  std::vector<Addend> candidate;
  std::vector<MomentPair> moments;
  std::optional<DType> format;

  Values hold(DType dtype, const std::vector<double>& numbers) {
    return tensors.emplace_back(encode(dtype, numbers)).values();
  }

  [[nodiscard]] double number(Values values, std::int64_t index) const {
    for (const Encoded& tensor : tensors) {
      if (tensor.bytes.data() == values.data) return tensor.numbers.at(index);
    }
    throw std::logic_error("these values are not held");
  }

  [[nodiscard]] double sum(const std::vector<Addend>& addends, std::int64_t index) const {
    long double total = 0;
    for (const auto& [values, weight] : addends) total += weight * number(values, index);
    return static_cast<double>(total);
  }

  /// Returns how many elements took part.
  std::int64_t work_out(const RowRun& run, std::vector<Sums>& rows) const {
    std::int64_t count = 0;
    for (std::int64_t i = 0; i < run.size; ++i) {
      const double r = round_to(format.value_or(DType::f64), sum(reference, run.reference + i));
      const double c = sum(candidate, run.candidate + i);
      bool agree = true;
      for (const MomentPair& moment : moments) {
        const double ours = number(moment.reference, run.reference + i);
        const double theirs = moment.scale * number(moment.candidate, run.candidate + i);
        agree = agree && std::abs(theirs - ours) <= moment.agreement * std::abs(ours);
      }
      if (!agree && std::isfinite(c)) continue;
      ++count;
      Sums& row = rows.at((run.column + i) / run.row_length);
      if (std::isfinite(c - r)) {
        row += {(c - r) * (c - r), (c - r) * r, r * r};
      } else if (r != c && !(std::isnan(r) && std::isnan(c))) {
        ++row.non_finite;
      }
    }
    return count;
  }

  void check(const RowRun& run) const {
    std::vector<Sums> want((run.column + run.size + run.row_length - 1) / run.row_length);
    std::vector<Sums> got(want.size(), {.non_finite = 100});
    const std::int64_t count = work_out(run, want);
    RunTotal total = add_row_differences({reference, candidate, moments, format}, run, got);
    EXPECT_EQ(total.count, count);
    Sums all;
    for (const Sums& row : want) all += row;
    want.push_back(all);
    got.push_back(total.sums += {.non_finite = 100});
    for (std::size_t row = 0; row < want.size(); ++row) {
      const auto& [dd, dr, rr, non_finite] = want[row];
      const double exact = 1e-26 * rr;  // What double precision itself leaves.
      ASSERT_NEAR(got[row].dd, dd, (1e-5 * dd) + exact) << "row " << row;
      ASSERT_NEAR(got[row].dr, dr, (1e-5 * std::sqrt(dd) * std::sqrt(rr)) + (1e-14 * rr))
          << "row " << row;
      ASSERT_NEAR(got[row].rr, rr, 1e-5 * rr) << "row " << row;
      ASSERT_EQ(got[row].non_finite, non_finite + 100) << "row " << row;
    }
  }
};

std::vector<double> spread(Random& random, std::int64_t count, double centre, double width) {
  std::vector<double> numbers(count);
  for (double& number : numbers) number = centre + (width * random.real());
  return numbers;
}

TEST_P(RowDifference, AgreesWithAScalarSumOnRandomOperands) {
  for (int seed = 0; seed < 150; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    constexpr std::array kLengths = {1, 3, 15, 16, 17, 64, 197, 512, 1100};
    RowRun run{random.between(0, 9), random.between(0, 9), random.between(0, 1300),
               random.pick(kLengths)};
    run.column = random.between(0, static_cast<int>(run.row_length) - 1);
    RowCase c;
    // Each tensor ends with the run, so that a sanitizer sees a read beyond it.
    const auto tensor = [&](std::int64_t first, double centre, double width) {
      const DType dtype = random.pick(kEveryFormat);
      auto numbers = spread(random, first + run.size, centre, width);
      if (is_floating(dtype) && run.size > 0 && seed % 3 == 0) random.pick(numbers) = std::nan("");
      return c.hold(dtype, numbers);
    };
    const bool single = seed % 2 == 0;
    for (int k = single ? 1 : random.between(1, 3); k > 0; --k) {
      c.reference.push_back({tensor(run.reference, 0, 100), 1 + random.real()});
    }
    for (int k = single ? 1 : random.between(1, 3); k > 0; --k) {
      c.candidate.push_back({tensor(run.candidate, 0, 100), 0.8 + random.real()});
    }
    for (int k = single ? 0 : random.between(0, 2); k > 0; --k) {
      c.moments.push_back(
          {tensor(run.reference, 50, 20), tensor(run.candidate, 100, 40), 0.5, 0.3});
    }
    if (seed % 10 == 1) c.format = random.pick(kEveryFormat);
    c.check(run);
  }
}

TEST_P(RowDifference, KeepsEachRowsDigitsAmongRowsOfMasksZerosAndOtherMagnitudes) {
  Random random(1);
  constexpr std::array kMagnitudes = {0.0, 1e-30, 1e-21, 1e-12, 1.0, 1e12, 1e30};
  std::vector<double> ours;
  std::vector<double> theirs;
  for (int row = 0; row < 100; ++row) {
    const int visible = row % 3 == 0 ? random.between(0, 39) : 40;
    int column = 0;
    for (const double number : spread(random, 40, 0, random.pick(kMagnitudes))) {
      const bool hidden = column++ >= visible;
      ours.push_back(hidden ? -HUGE_VAL : number);
      theirs.push_back(hidden ? -HUGE_VAL : number * (1 + (1e-6 * random.real())));
    }
  }
  for (const DType dtype : {DType::f32, DType::bf16}) {
    RowCase c;
    c.reference = {{c.hold(DType::f32, ours)}};
    c.candidate = {{c.hold(dtype, theirs)}};
    c.check({.size = 4000, .row_length = 40});
  }
}

TEST_P(RowDifference, SumsAddendsWithoutRoundOffOfItsOwn) {
  Random random(2);
  RowCase c;
  std::vector<double> sums(300);
  for (int k = 0; k < 3; ++k) {
    c.candidate.push_back({c.hold(DType::f32, spread(random, 300, 0, 1e-25)), 1.0 / 3});
  }
  for (int i = 0; i < 300; ++i) sums[i] = c.sum(c.candidate, i);
  c.reference = {{c.hold(DType::f32, sums)}};  // All that differs is this one rounding.
  c.check({.size = 300, .row_length = 100});

  const Values values = c.candidate.front().values;
  const std::array unchanged = {Addend{values, 1.0 / 3}, Addend{values, -1.0 / 3}};
  Sums row;
  add_row_differences({unchanged, unchanged}, {.size = 300, .row_length = 300}, {&row, 1});
  EXPECT_EQ(row.rr, 0);
}

/// Each finite number of a small format, and what lies at and around each tie between two of them.
std::vector<double> around_ties(DType format) {
  const auto& table = magnitudes(format);
  std::vector<double> numbers = {HUGE_VAL, -HUGE_VAL, std::nan(""), 1e30};
  for (std::size_t i = 0; i + 1 < table.size(); i += table.size() > 256 ? 61 : 1) {
    const double tie = (table[i] + table[i + 1]) / 2;
    numbers.insert(numbers.end(), {table[i], tie, -tie, tie * (1 + 0x1p-22), tie * (1 - 0x1p-22)});
  }
  return numbers;
}

TEST_P(RowDifference, RoundsTheReferenceAsRoundToDoes) {
  for (const DType format : {DType::bf16, DType::f16, DType::e4m3, DType::e5m2}) {
    RowCase c{.format = format};
    const auto numbers = around_ties(format);
    c.reference = {{c.hold(DType::f64, numbers)}};
    c.candidate = {{c.hold(DType::f64, numbers)}};
    c.check({.size = std::ssize(numbers)});
  }
}

TEST_P(RowDifference, GivesTheSameBitsAtAnyAddress) {
  Random random(3);
  for (const DType dtype : kEveryFormat) {
    const Encoded r = encode(dtype, spread(random, 333, 0, 100));
    const Encoded c = encode(dtype, spread(random, 333, 0, 100));
    const Sums want = difference(r.values(), c.values(), 333);
    for (const std::int64_t shift : {1, 3, 8}) {
      std::vector<std::byte> moved(shift * size_of(dtype));
      moved.insert(moved.end(), r.bytes.begin(), r.bytes.end());
      const Sums got = difference(Values{moved.data(), dtype}.at(shift), c.values(), 333);
      EXPECT_EQ(std::tie(got.dd, got.dr, got.rr), std::tie(want.dd, want.dr, want.rr));
    }
  }
}

TEST_P(RowDifference, FindsTheRowInWhichLargeIntegersDiffer) {
  const std::vector<std::int64_t> ours(30, 1LL << 60);
  auto theirs = ours;
  ++theirs[17];
  const std::array reference = {
      Addend{{reinterpret_cast<const std::byte*>(ours.data()), DType::i64}}};
  const std::array candidate = {
      Addend{{reinterpret_cast<const std::byte*>(theirs.data()), DType::i64}}};
  std::vector<Sums> rows(3);
  add_row_differences({reference, candidate}, {.size = 30, .row_length = 10}, rows);
  EXPECT_EQ(std::tuple(rows[0].dd, rows[1].dd, rows[2].dd), std::tuple(0, 1, 0));
}

using ValueCheck = OnInstructionSet;
INSTANTIATE_TEST_SUITE_P(, ValueCheck, instruction_sets(), instruction_set_name);

TEST_P(ValueCheck, AllFiniteFindsOneBadValueAnywhere) {
  for (const DType dtype : kEveryFormat) {
    const std::vector<double> fine(131, is_floating(dtype) ? -largest(dtype) : -1);
    EXPECT_TRUE(all_finite(encode(dtype, fine).values(), 131)) << to_string(dtype);
    if (!is_floating(dtype)) continue;
    for (const double bad : {std::nan(""), HUGE_VAL, -HUGE_VAL}) {
      for (const std::int64_t at : {0, 77, 130}) {
        auto numbers = fine;
        numbers[at] = bad;
        const Encoded encoded = encode(dtype, numbers);
        EXPECT_FALSE(all_finite(encoded.values(), 131)) << to_string(dtype) << " at " << at;
        EXPECT_TRUE(all_finite(encoded.values(), at));
      }
    }
  }
}

TEST_P(ValueCheck, FitsFormatHoldsWhereRoundingChangesNothing) {
  for (const DType format : {DType::bf16, DType::f16}) {
    auto numbers = around_ties(format);
    numbers.push_back(FLT_MAX);
    for (const DType dtype : {DType::f32, DType::f64}) {
      std::size_t at = 0;
      for (const double number : numbers) {
        std::vector<double> ones(19, 1);
        at = (at + 1) % ones.size();
        ones[at] = number;
        const Encoded encoded = encode(dtype, ones);
        const double stored = encoded.numbers[at];
        ASSERT_EQ(is_representable(encoded.values(), 19, format),
                  round_to(format, stored) == stored)
            << stored << " in " << to_string(dtype) << " for " << to_string(format);
      }
    }
  }
}

}  // namespace
}  // namespace ttrace::test
