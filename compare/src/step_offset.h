#pragma once

#include "ttrace/rules.h"
#include "ttrace/trace.h"

namespace ttrace {

/// The step of the reference at which the candidate resumes, or 0. A run from step 0 is taken for
/// resumed only if the reference's chosen `steps` begin later. Throws `Error`.
[[nodiscard]] int find_step_offset(const Trace& reference, const std::vector<int>& steps,
                                   const Trace& candidate, const Rules& rules);

}  // namespace ttrace
