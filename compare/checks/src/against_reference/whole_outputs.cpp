#include <algorithm>
#include <ranges>

#include "checks/check.h"

namespace ttrace {
namespace {

/// A loss, or a few of them, may be each rank's share.
bool is_loss(const Shape& shape) { return element_count(shape) <= (shape.size() < 2 ? 4 : 1); }

bool is_inferred_partial_sum(const TensorResult& result) {
  return result.status == Status::matched && result.phase == Phase::forward &&
         result.layout().candidate.partial() && !result.layout().reference.partial() &&
         result.layout().candidate.source != LayoutSource::rule;
}

/// The innermost module whose own code handed the partial sum on.
std::string first_to_pass_it_on(const CheckInput& in, const TensorResult& output) {
  int call = output.tensor().call;
  for (const TensorResult& result :
       std::span(in.results.all).first(output.index()) | std::views::reverse) {
    if (result.id().role != Role::output) break;
    if (is_inferred_partial_sum(result)) call = in.reference.call(result.tensor().call).parent;
  }
  return in.reference.module_of(call);
}

}  // namespace

/// Inside the model, a partial sum is checked by what is computed from it. Nothing follows an
/// output.
CheckResult check_whole_outputs(const CheckInput& in, Turn turn) {
  if (turn != Turn::borders) return {};
  for (const TensorResult& result : in.results.all) {
    if (result.id().role != Role::output || !result.id().module.empty() ||
        !is_inferred_partial_sum(result) || is_loss(result.tensor().shard_shape()))
      continue;
    const auto ranks = summed_ranks(in.alignment(result));
    Finding finding = finding_on(result.id(), Phase::forward, result.pair.candidate->ranks());
    finding.subject = finding.module = first_to_pass_it_on(in, result);
    finding.cause = Cause::missing_reduction;
    finding.evidence = {Evidence{
        "partial-output",
        {{"tensor", result.id()}, {"ranks", ranks}, {"axis", axis_of_group(in.candidate, ranks)}}}};
    return {{finding}};
  }
  return {};
}

}  // namespace ttrace
