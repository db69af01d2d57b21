#pragma once

#include <cstdint>
#include <span>

#include "ttrace/dtype.h"

namespace ttrace {

/// Sums over a reference r and a candidate c, with d = c - r. Those of disjoint parts add up.
struct Sums {
  double dd = 0;
  double dr = 0;
  double rr = 0;
  /// Elements that hold NaN or infinity on one side only. They are in none of the sums.
  std::int64_t non_finite = 0;

  Sums& operator+=(const Sums& other) {
    dd += other.dd;
    dr += other.dr;
    rr += other.rr;
    non_finite += other.non_finite;
    return *this;
  }
};

/// Compares `scale * candidate` with `reference` in one vectorized pass.
///
/// Elements that are the same non-finite value on both sides count as equal zeros. So do the
/// lowest numbers of the two dtypes, which attention masks use in place of minus infinity.
/// Thread-safe.
[[nodiscard]] Sums difference(Values reference, Values candidate, std::int64_t count,
                              double scale = 1);

/// The same for values that are already widened, all in double precision.
[[nodiscard]] Sums difference(std::span<const double> reference, std::span<const double> candidate);

/// Converts the first `out.size()` values. Exact, except for integers beyond 2^53.
void widen(Values values, std::span<double> out);

}  // namespace ttrace
