#pragma once

#include "pair/correspondence.h"

namespace ttrace {

/// A correct candidate's activation gradients may be a multiple of the reference's. This is the
/// factor that follows from the two runs' loss scales and data-parallel sizes.
[[nodiscard]] double usual_gradient_factor(const Correspondence& runs);

/// The harmless factor nearest to the one that was seen, or the usual one if none is near.
/// Parameters' gradients may carry none, so this choice moves the blame and never the verdict.
/// `output_slices` is over how many ranks the candidate spreads the model's output.
[[nodiscard]] double nearest_gradient_factor(const Correspondence& runs, int output_slices,
                                             double seen);

/// Parameters' gradients carry no free factor, so if all of them match, one of these on some of the
/// activations' is harmless. A differentiable all-gather, or a penalty on a gradient, leaves one.
[[nodiscard]] std::vector<double> second_gradient_factors(const SampleMap& samples);

}  // namespace ttrace
