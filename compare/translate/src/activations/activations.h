#pragma once

#include "measure/executor.h"
#include "weights/weights.h"

namespace ttrace {

struct TranslatedActivations {
  std::deque<Tensor> tensors;  ///< Under the reference's ids and calls.
  std::string first_wrong;     ///< The first module at which the error leaps, if any.
};

/// Finds a port's activations and their gradients. One that weights identify is paired whatever
/// its values, unless what is computed from it agrees. Any other is paired only by its values.
[[nodiscard]] TranslatedActivations translate_activations(
    const Correspondence& runs, const Weights& weights, const Shapes& shapes,
    const std::vector<Conversion>& conversions, Executor& executor);

}  // namespace ttrace
