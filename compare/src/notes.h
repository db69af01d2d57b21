#pragma once

#include "step.h"

namespace ttrace {

/// Adds it unless the report has it already.
void add_note(Report& report, std::string text);

/// Notes what a step could not show, and what widened its limits.
void add_notes(const Step& step, bool first, Report& report);

}  // namespace ttrace
