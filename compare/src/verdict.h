#pragma once

#include "step.h"

/// Turns judged steps into the parts of a report that are no findings.
namespace ttrace {

/// Adds it unless the report has it already.
void add_note(Report& report, std::string text);

/// Adds each tensor's outcome, and notes on what the step could not show.
void add_outcomes(const Step& step, bool first, Report& report);

/// Sets the strength and the verdict from all that the report holds.
void draw_verdict(Report& report, const Rules& rules);

}  // namespace ttrace
