#pragma once

#include <algorithm>
#include <cmath>
#include <span>

#include "ttrace/difference.h"

namespace ttrace {

/// How a candidate c differs from a reference r, with d = c - r. docs/reference/error-model.md has
/// the definitions and their reasons.
struct Statistics {
  double error = 0;  ///< |d| / |r|
  double gain = 0;   ///< <d, r> / |r|^2
  double row = 0;    ///< The worst row's |d| over the larger of its own and a typical row's |r|.

  double gain_spread = 0;  ///< The standard error of the gain across rows.
  double residual = 0;     ///< The part of the error that no scale factor explains.
  double angle = 0;        ///< The sine of the angle between c and r.

  double reference_norm = 0;
  double candidate_norm = 0;
  double difference_norm = 0;
  std::int64_t count = 0;
  std::int64_t non_finite = 0;

  std::int64_t rows = 0;
  std::int64_t worst_row = 0;
  std::int64_t differing_rows = 0;
  std::int64_t bad_rows = 0;    ///< Those whose error is at least a quarter of the worst.
  std::int64_t clean_rows = 0;  ///< Those whose own error is under a sixteenth of the whole's.
  double other_rows_error = 0;  ///< The part of the error that lies outside the bad rows.
  /// How many equal rows would carry the reference's weight. Few means few independent errors.
  double effective_rows = 0;

  /// How many numbers stood for each row. 0 if the elements themselves were compared.
  int sketch_width = 0;
  /// The two runs' sketches cover other columns, so only their agreement means anything.
  bool misaligned = false;
  /// By how much the reference's sketch happens to be shorter than the reference. The gain is
  /// less certain by as much.
  double sketch_loss = 1;

  /// How many numbers were compared.
  [[nodiscard]] double numbers() const {
    return static_cast<double>(sketch_width > 0 ? rows * sketch_width : count);
  }

  [[nodiscard]] double reference_rms() const {
    return reference_norm / std::sqrt(static_cast<double>(std::max<std::int64_t>(count, 1)));
  }
};

/// `floor` stands in for |r| where that is smaller, as when r is zero but for round-off.
[[nodiscard]] Statistics summarize(std::span<const Sums> rows, std::int64_t count, double floor);

/// The same from the sums of sketches, with `width` numbers for each row. A sketch can come out far
/// shorter than its row, so errors count against `squares`, which are the reference's true ones.
[[nodiscard]] Statistics summarize_sketches(std::span<const Sums> rows,
                                            std::span<const double> squares, int width,
                                            std::int64_t count, double floor);

}  // namespace ttrace
