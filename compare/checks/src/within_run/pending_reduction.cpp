#include "checks/check.h"

namespace ttrace {

/// A block may end before its gradients are reduced. If the last one does, nothing shows that they
/// ever are, unless the framework itself is holding the reduction back.
CheckResult check_pending_reduction(const CheckInput& in, Turn turn) {
  if (turn != Turn::final_values || !in.is_last_step) return {};
  for (const TensorResult& result : in.results.all) {
    const TensorId& id = result.id();
    if (id.role != Role::gradient || !awaits_reduction(in.candidate, id) ||
        in.runs.rules.ignores(id))
      continue;
    const bool is_own = result.comparison && result.pair.may_be_partial;
    if (is_own && in.candidate.info().pending_sync == PendingSync::declared)
      return {.notes = {Evidence{"reduction-not-checked", {{"step", id.step}}}}};
    if (is_own || result.reason.kind == "reduced-later")
      return {.incomparable = Evidence{"never-reduced", {{"step", id.step}, {"tensor", id}}}};
  }
  return {};
}

}  // namespace ttrace
