#pragma once

#include "ttrace/report.h"

namespace ttrace {

[[nodiscard]] Sensitivity sensitivity_of(const std::vector<ComparedTensor>& compared);

/// Why a report's tensors could all have matched in spite of a gross fault.
[[nodiscard]] std::optional<Evidence> too_weak(const Report& report);

/// Whether the bounds before the optimizer are wider than a comparison in its dtype should need.
[[nodiscard]] bool has_wide_bounds(const Report& report);

}  // namespace ttrace
