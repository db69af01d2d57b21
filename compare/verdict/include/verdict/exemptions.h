#pragma once

#include "checks/check.h"

/// Which tensors that failed, or are missing, are not held against the candidate.
namespace ttrace {

/// The failures that a top-k tie which was broken differently can explain. They are inconclusive.
[[nodiscard]] std::vector<Exemption> explained_by_ties(const TensorResults& results);
/// Why the step is no match if there are `count` of those.
[[nodiscard]] Evidence tie_evidence(const TensorResults& results, std::size_t count);

/// The missing tensors that cannot hide a fault: those inside a module whose own boundary matches,
/// as with a fused kernel, and those that only lead up to something that matches.
[[nodiscard]] std::vector<Exemption> harmlessly_missing(const CheckInput& in);

/// The tensors that differ, or are missing, because of a waived finding: its own, and those that
/// are computed from them.
[[nodiscard]] std::vector<Exemption> downstream_of(const CheckInput& in, const Finding& waived);
/// All that differ, in a step after one that a waived finding has changed.
[[nodiscard]] std::vector<Exemption> all_differing(const TensorResults& results);

}  // namespace ttrace
