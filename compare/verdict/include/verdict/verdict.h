#pragma once

#include "checks/check.h"

namespace ttrace {

struct Coverage {
  std::vector<ComparedTensor> compared;
  std::vector<Skip> skipped;
};

/// Lists each tensor of the step as compared or as skipped.
[[nodiscard]] Coverage coverage_of(const CheckInput& in,
                                   const std::map<TensorId, double>& formula_bounds);

/// What the step could not show. This matters only if it is otherwise a match.
[[nodiscard]] std::vector<Evidence> notes_on_coverage(const CheckInput& in);
/// What widened the step's tolerances, or narrowed its capture.
[[nodiscard]] std::vector<Evidence> notes_on_settings(const CheckInput& in);
/// On a resumed run, decoding and compiled code.
[[nodiscard]] std::vector<Evidence> notes_on_translation(const CheckInput& in);
/// For two runs in exact mode: where they lose digits, and what twins leave out.
[[nodiscard]] std::vector<Evidence> notes_on_exactness(const CheckInput& in);

/// Sets the sensitivity and the verdict from all that the report holds.
[[nodiscard]] Report with_verdict(Report report, const Rules& rules);

}  // namespace ttrace
