#pragma once

#include "pair/alignment.h"

namespace ttrace {

/// A sketch cannot tell a variance below this share of the squared mean from none.
inline constexpr double kConstantSketch = 1e-5;

/// The mean and the variance of some numbers.
struct MeanAndVariance {
  double count = 0;
  double mean = 0;
  double variance = 0;

  void add(double value);
};

struct PairMoments {
  MeanAndVariance reference;
  MeanAndVariance candidate;
  MeanAndVariance difference;
};

/// Over the finite elements that an alignment pairs, in the candidate's first replica times
/// `scale`. It reads up to four million elements of each pair of tiles, in every process, on one
/// thread. Sketches give the moments of each whole tensor, and none of the difference.
[[nodiscard]] PairMoments moments_of(const Alignment& alignment, double scale);

}  // namespace ttrace
