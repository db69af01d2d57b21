#pragma once

#include "diagnose/diagnose.h"

/// Which module is at fault for a tensor that differs.
namespace ttrace {

/// The finding for a failed activation.
[[nodiscard]] Finding blame_call(const CheckInput& in, const TensorResult& failed);

/// The finding for a missing activation, if the candidate never called its module, which has
/// parameters.
[[nodiscard]] std::optional<Finding> skipped_call(const CheckInput& in,
                                                  const TensorResult& missing);

/// Findings for the failed parameter gradients of the `wanted` modules. A module that was handed a
/// partial sum, or no gradient, is left out: it is wrong through no fault of its own.
[[nodiscard]] std::vector<Finding> explain_gradients(
    const CheckInput& in, const std::function<bool(const std::string&)>& wanted);

/// Nested modules that each return their child's output all get the same gradient. This is the
/// outermost one's. In isolation the innermost sees it first, and the others see its substitute.
[[nodiscard]] const TensorResult& arrival_of(const CheckInput& in, const TensorResult& gradient);

/// The inferred partial sums that lead up to a failure and were used as whole, the last first.
[[nodiscard]] std::vector<const TensorResult*> unreduced_before(const CheckInput& in,
                                                                const TensorResult& failed);

[[nodiscard]] Diagnosis diagnose_isolated(const CheckInput& in,
                                          std::span<const TensorResult* const> differing);

}  // namespace ttrace
