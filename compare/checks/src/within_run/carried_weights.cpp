#include "checks/check.h"

namespace ttrace {

/// A step must use the weights that the optimizer left in the step before. The comparison with the
/// reference cannot see this, since one update is smaller than the drift between two runs.
CheckResult check_carried_weights(const CheckInput& in, Turn turn) {
  if (turn != Turn::carried_weights || in.previous == nullptr || in.isolated) return {};
  std::vector<Finding> findings;
  for (const TensorResult& result : in.results.all) {
    const TensorId& id = result.id();
    if (id.role != Role::weight || !result.comparison) continue;
    // A script may change its weights between steps. Then the reference does so too.
    if (!passes(compare_with_last_step(in.executor, in.previous->reference, in.reference, id,
                                       result.layout().reference)))
      continue;
    const auto used = compare_with_last_step(in.executor, in.previous->candidate, in.candidate, id,
                                             result.layout().candidate);
    if (!used || used->passes() || used->alignment.reference.front().replica_count() > 1) continue;

    Finding& finding = findings.emplace_back(finding_on(id, Phase::optimizer, *used));
    finding.step = in.previous->reference.step();
    finding.cause = Cause::stale;
    finding.excess = excess_of(*used);
    finding.evidence = {Evidence{"stale-weight", {{"step", id.step}, {"ranks", finding.ranks}}}};
  }
  return {std::move(findings)};
}

}  // namespace ttrace
