#pragma once

#include "checks/check.h"

namespace ttrace {

/// Adds what a finding may owe to a port's conversion of its weights, or to a compiler.
void add_suspects(const CheckInput& in, Finding& finding);

}  // namespace ttrace
