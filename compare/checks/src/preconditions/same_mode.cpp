#include "checks/check.h"

namespace ttrace {

/// Against an ordinary run, an exact one would give a match that is weaker than it looks.
CheckResult check_same_mode(const CheckInput& in, Turn turn) {
  const bool exact = in.reference.info().exact;
  if (turn != Turn::same_data || exact == in.candidate.info().exact) return {};
  return {.incomparable = Evidence{"one-run-exact", {{"reference", exact}}}};
}

}  // namespace ttrace
