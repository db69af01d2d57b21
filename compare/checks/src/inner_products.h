#pragma once

#include "checks/check.h"

namespace ttrace {

/// The change of the loss that a gradient predicts from its tensor's change between two runs.
/// The gradient is the mean of the two runs', which makes that exact to second order.
struct Prediction {
  double value = 0;
  double slack = 0;  ///< What round-off, curvature and kinks may add.
  double size = 0;   ///< What the terms would sum to with random signs.
  /// With a faintly nudged run: `size` for the terms' round-off, and `value` for that run.
  double noise = 0;
  double faint = 0;

  [[nodiscard]] Prediction plus(const Prediction& other, double factor = 1) const;
};

/// `gradient` is of `in.candidate`; `in.reference` is the same run from nudged weights. It is
/// summed over microbatches and ranks, with replicas counted once, and without the loss scale or
/// clipping. Nothing if either run lacks the values.
[[nodiscard]] std::optional<Prediction> predict(const CheckInput& in, const Tensor& gradient);

/// The true change of the losses, and how many ranks have losses of their own.
[[nodiscard]] std::pair<Prediction, int> change_of_losses(const CheckInput& in);

}  // namespace ttrace
