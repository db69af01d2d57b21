#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "ttrace/difference.h"

namespace ttrace {

struct Addend {
  Values values;
  double weight = 1;
};

/// An optimizer moment of both runs, indexed like the operands. An element is compared only if its
/// moments satisfy |scale * candidate - reference| <= agreement * |reference|, or if the
/// candidate's own value is not finite.
struct MomentPair {
  Values reference;
  Values candidate;
  double scale = 1;
  double agreement = 0;
};

/// What is compared. Each side is the weighted sum of its addends, of which there is at least one.
struct Operands {
  std::span<const Addend> reference;
  std::span<const Addend> candidate;
  std::span<const MomentPair> moments;
  std::optional<DType> round_reference;  ///< The reference's sum is first rounded to this dtype.
  /// Skips fill values: elements where both sides are at least this, or both at most its negative.
  std::optional<double> fill_limit;
};

/// A range of elements that is contiguous in both operands, and how it divides into rows.
struct RowRun {
  std::int64_t reference = 0;  ///< The first element's index in the reference's tensors.
  std::int64_t candidate = 0;  ///< The same for the candidate.
  std::int64_t size = 0;
  std::int64_t row_length = 1;
  std::int64_t column = 0;  ///< The first element's place in its row, below `row_length`.
};

struct RunTotal {
  Sums sums;
  std::int64_t count = 0;  ///< The elements that were not skipped.
};

/// Adds the sums of the run's k-th row to `rows[k]`, which must exist.
///
/// Non-finite values count as in `difference`. So do masks and the largest integers, if the
/// operands are ones that `difference` could take: a single addend on each side, the reference's of
/// weight 1, with neither moments nor rounding. On one kind of processor, the result depends only
/// on the values and on where the run begins and ends. Thread-safe.
RunTotal add_row_differences(const Operands& operands, const RowRun& run, std::span<Sums> rows);

/// Whether none of the values is NaN or infinite.
[[nodiscard]] bool all_finite(Values values, std::int64_t count);

/// Whether `round_to(dtype, value) == value` holds for all values.
[[nodiscard]] bool is_representable(Values values, std::int64_t count, DType dtype);

}  // namespace ttrace
