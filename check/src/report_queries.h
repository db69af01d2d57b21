#pragma once

#include <set>

#include "ttrace/report.h"
#include "ttrace/run.h"

/// What the staged check asks of a report, to choose its next job.
namespace ttrace {

/// Those whose own ops may show the fault.
[[nodiscard]] std::set<std::string> blamed_modules(const Report& report);

/// A small fault in a module may first show in a parameter's gradient. In a late window, where the
/// weights have drifted, any fault may first show anywhere.
[[nodiscard]] bool may_be_misplaced(const Report& report, const Steps& steps);

/// Whether the report has findings that no threshold decided, so that no further run can help.
[[nodiscard]] bool is_certain(const Report& report);

/// Whether the first finding has a cause that round-off cannot mimic, and is far past its limit.
[[nodiscard]] bool is_beyond_doubt(const Report& report);

[[nodiscard]] bool drew_same_masks(const Report& report);

/// Of the `known` modules, the layers in which sketches show a fault, may hide its origin, or could
/// not be compared. A module outside the layers stands for itself.
[[nodiscard]] std::set<std::string> layers_in_doubt(const Report& report,
                                                    const std::set<std::string>& known);

/// The candidate's compiled modules that hold a finding, and are more than one layer.
[[nodiscard]] std::set<std::string> blamed_regions(const Report& report);

[[nodiscard]] bool has_problem(const Report& report, std::string_view kind);

/// Whether the candidate got other data, or has taken another number of steps.
[[nodiscard]] bool is_at_another_step(const Report& report);

}  // namespace ttrace
