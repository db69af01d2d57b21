#include "checks/check.h"

namespace ttrace {

/// A parameter may be padded to another size, if the padding stays out of the computation. Padding
/// that gets a gradient does not.
CheckResult check_padding(const CheckInput& in, Turn turn) {
  if (turn != Turn::padding) return {};
  std::vector<Finding> findings;
  for (const TensorResult& result : in.results.all) {
    if (result.id().role != Role::gradient || !result.comparison ||
        !in.results.layouts.padded_parameters.contains(parameter_name(result.id())))
      continue;
    const PairLayout& layout = result.layout();
    const auto ours = assemble(result.tensor().shards, layout.reference);
    const auto theirs = assemble(result.pair.candidate->shards, layout.candidate);
    if (!ours || !theirs) continue;
    const double padding =
        element_count(theirs->shape) > element_count(ours->shape)
            ? result.pair.options.scale *
                  norm_of(in.executor, *result.pair.candidate, layout.candidate, &ours->shape)
            : norm_of(in.executor, result.tensor(), layout.reference, &theirs->shape);
    const double share = padding == 0 ? 0 : padding / result.statistics().reference_norm;
    // A large negative mask leaves a tiny gradient, where minus infinity leaves none.
    const double allowed = epsilon(DType::f32);
    if (share <= allowed) continue;

    Finding& finding =
        findings.emplace_back(finding_on(result.id(), Phase::setup, *result.comparison));
    finding.cause = Cause::unmasked_padding;
    finding.excess = {Statistic::error, share, allowed};
    finding.evidence = {Evidence{"unmasked-padding",
                                 {{"reference", ours->shape},
                                  {"candidate", theirs->shape},
                                  {"flag", in.candidate.info().padding_flag}}}};
  }
  return {std::move(findings)};
}

}  // namespace ttrace
