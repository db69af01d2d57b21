#pragma once

#include "checks/check.h"

namespace ttrace {

/// The faults of the candidate's starting weights that show even though they were drawn from
/// another random stream than the reference's.
[[nodiscard]] CheckResult check_own_initialization(const CheckInput& in);

}  // namespace ttrace
