#include "checks/check.h"

namespace ttrace {

/// No cast changes a twin, so a finite difference cannot see a gradient that is rounded on its way.
/// The dtypes can: the backward pass must not go through a narrower format than the forward pass.
CheckResult check_gradient_digits(const CheckInput& in, Turn turn) {
  if (turn != Turn::derivative) return {};
  const RunGraph& run = in.candidate;
  DType forward = DType::f32;
  for (const Tensor* tensor : run.tensors()) {
    if (is_forward(tensor->id.role) || tensor->id.role == Role::weight)
      forward = coarser(forward, tensor->coarsest(&TwinDTypes::lineage));
  }
  // Clipping takes one gradient's lineage to all, but not its digits.
  for (const auto field : {&TwinDTypes::digits, &TwinDTypes::lineage}) {
    for (const Tensor* tensor : run.tensors()) {
      const TensorId& id = tensor->id;
      const DType used = tensor->coarsest(field);
      const bool is_tested = id.role == Role::gradient
                                 ? !run.info().reduces_in_16_bits
                                 : is_backward(id.role) && field == &TwinDTypes::lineage;
      if (!is_tested || size_of(used) >= size_of(forward) || in.runs.rules.ignores(id)) continue;
      Finding finding = finding_on(id, phase_of(*tensor), tensor->ranks());
      if (tensor->call >= 0)
        finding.subject = finding.module = run.module_of(run.producer_of(*tensor));
      finding.cause = Cause::low_precision;
      finding.evidence = {
          Evidence{"coarse-gradient", {{"tensor", id}, {"used", used}, {"forward", forward}}}};
      return {{finding}};
    }
  }
  return {};
}

}  // namespace ttrace
