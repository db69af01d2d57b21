#pragma once

#include "checks/check.h"

namespace ttrace {

/// For a step without gradients, of a model from token ids to logits. Each position's token is the
/// next one that the reference was fed.
[[nodiscard]] std::optional<LogProbabilities> compare_log_probabilities(const CheckInput& in);

}  // namespace ttrace
