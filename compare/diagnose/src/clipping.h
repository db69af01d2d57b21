#pragma once

#include "checks/check.h"

/// A wrong gradient changes the norm, and so clipping puts a factor on all the right ones.
namespace ttrace {

/// What clipping had multiplied the gradients of the run's first rank by when they were recorded.
[[nodiscard]] double clip_factor(const RunGraph& run, const CheckInput& in);

/// Drops the findings whose factor is that of clipping, unless that is all of them.
[[nodiscard]] std::vector<Finding> without_effect_of_clipping(const CheckInput& in,
                                                              std::vector<Finding> findings);

/// Where the candidate's ranks found different norms: drops the gradients that match once each
/// rank's own factor is undone.
[[nodiscard]] std::vector<const TensorResult*> without_effect_of_unequal_clipping(
    const CheckInput& in, std::vector<const TensorResult*> gradients);

}  // namespace ttrace
