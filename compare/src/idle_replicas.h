#pragma once

#include "step.h"

namespace ttrace {

/// Findings for parameters of which some ranks hold a value, but no gradient or no update, where
/// another rank shows that this is no division of labour. `role` is one of those two.
[[nodiscard]] std::vector<Finding> idle_replicas(const Step& step, Role role);

/// Whether ranks update whole parameters for one another, and the step does not hand them over.
[[nodiscard]] bool leaves_replicas_behind(const Step& step);

}  // namespace ttrace
