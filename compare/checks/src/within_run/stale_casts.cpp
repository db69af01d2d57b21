#include "checks/check.h"

namespace ttrace {

/// A cast of a weight must be made again once the optimizer has changed the weight. The values hide
/// this at a small learning rate.
CheckResult check_stale_casts(const CheckInput& in, Turn turn) {
  if (turn != Turn::carried_weights) return {};
  std::set<std::string> stale;
  for (const std::string& module : in.candidate.info().stale_casts) {
    const std::string name = in.runs.rules.rename(module);
    if (!in.reference.info().stale_casts.contains(name)) stale.insert(name);
  }
  for (const CallNode& call : in.candidate.calls()) {
    if (!stale.contains(call.module)) continue;
    return {{{.module = call.module,
              .phase = Phase::forward,
              .step = in.candidate.step(),
              .ranks = in.candidate.ranks(),
              .cause = Cause::stale,
              .subject = call.module,
              .evidence = {Evidence{
                  "stale-cast", {{"step", in.candidate.step()}, {"more", stale.size() - 1}}}}}}};
  }
  return {};
}

}  // namespace ttrace
