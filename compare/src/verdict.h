#pragma once

#include "step.h"

/// Turns judged steps into the parts of a report that are neither findings nor notes.
namespace ttrace {

/// Lists each tensor as compared or as skipped.
void add_outcomes(const Step& step, Report& report);

/// Sets the strength and the verdict from all that the report holds.
void draw_verdict(Report& report, const Rules& rules);

}  // namespace ttrace
