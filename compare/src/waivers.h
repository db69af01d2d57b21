#pragma once

#include "step.h"

namespace ttrace {

/// Excuses the tensors that differ, or are missing, because of a waived finding: its own, and those
/// that are computed from them. Returns whether that reaches beyond the step's starting values.
bool excuse_downstream(Step& step, const Finding& waived);

/// Excuses all that differs, in a step after one that a waived finding has changed.
void excuse_everything(Step& step);

}  // namespace ttrace
