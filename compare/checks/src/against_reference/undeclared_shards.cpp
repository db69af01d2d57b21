#include <algorithm>

#include "checks/check.h"

namespace ttrace {

/// A framework that takes a parameter for a replica counts one rank's part of it in the gradient
/// norm, and saves that part alone.
CheckResult check_undeclared_shards(const CheckInput& in, Turn turn) {
  const auto& axes = in.candidate.info().replica_axes;
  if (turn != Turn::structure || axes.empty()) return {};
  std::vector<Finding> findings;
  for (const TensorResult& result : in.results.all) {
    if (result.id().role != Role::weight || result.status != Status::matched) continue;
    const Tensor& theirs = *result.pair.candidate;
    const auto axis = axes.find(parameter_name(theirs.shards.front().record->id));
    const InferredLayout& layout = result.layout().candidate;
    if (axis == axes.end() || layout.source == LayoutSource::rule) continue;
    const auto cuts = [&](const Placement& p) {
      return p.at.axis == axis->second && p.split.cuts();
    };
    if (std::ranges::none_of(layout.factors, &Split::cuts, &InferredLayout::Factor::split) &&
        std::ranges::none_of(theirs.shards.front().record->layout, cuts))
      continue;
    Finding& finding = findings.emplace_back(finding_on(result.id(), Phase::setup, theirs.ranks()));
    finding.cause = Cause::undeclared_shard;
    finding.evidence = {
        Evidence{"undeclared-shard",
                 {{"part", theirs.shard_shape()},
                  {"whole", result.tensor().shard_shape()},
                  {"axis", in.candidate.info().role_of(NameOf::axis, axis->second)}}}};
  }
  return {std::move(findings)};
}

}  // namespace ttrace
