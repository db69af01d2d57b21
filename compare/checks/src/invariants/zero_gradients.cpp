#include "checks/check.h"

namespace ttrace {

/// Once an optimizer has used a gradient, the next backward pass must not add to it.
CheckResult check_zero_gradients(const CheckInput& in, Turn turn) {
  CheckResult checked;
  const RunInfo& info = in.candidate.info();
  if (turn != Turn::zero_gradients || in.candidate_before == nullptr || !info.knows_training)
    return checked;
  for (const Tensor* gradient : in.candidate.tensors()) {
    TensorId id = gradient->id;
    id.step = in.candidate_before->step();
    if (id.role != Role::gradient || in.candidate_before->find(id, Role::update) == nullptr ||
        in.runs.rules.ignores(id))
      continue;
    ++checked.tested;
    if (!info.kept_gradients.contains(parameter_name(gradient->shards.front().record->id)))
      continue;
    Finding& finding = checked.findings.emplace_back(
        finding_on(gradient->id, Phase::gradients, gradient->ranks()));
    finding.cause = Cause::stale;
    finding.evidence = {Evidence{"kept-gradient", {{"step", id.step}}}};
  }
  return checked;
}

}  // namespace ttrace
