#include "checks/check.h"

namespace ttrace {

/// Code that ran eagerly says nothing about what the compiler makes of it.
CheckResult check_compiled_code(const CheckInput& in, Turn turn) {
  const auto& uncompiled = in.candidate.info().uncompiled;
  if (turn != Turn::final_values || !in.is_last_step || uncompiled.empty()) return {};
  const auto& [module, why] = *uncompiled.begin();
  if (why == "function") return {.incomparable = Evidence{"compiled-function"}};
  return {.incomparable = Evidence{"ran-eagerly", {{"module", module}, {"exact", why == "exact"}}}};
}

}  // namespace ttrace
