#include "culprit.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "causes/causes.h"

namespace ttrace {
namespace {

/// The results before this one, the last first.
auto results_before(const CheckInput& in, const TensorResult& result) {
  return std::span(in.results.all).first(result.index()) | std::views::reverse;
}

/// A module whose weights the framework has sharded must reduce what it returns. An expert leaves
/// that to its dispatcher.
bool must_reduce(const CheckInput& in, const TensorResult& partial) {
  const auto is_sharded_weight = [&](const Tensor* tensor) {
    return tensor->id.role == Role::weight && tensor->id.module == partial.id().module &&
           std::ranges::any_of(tensor->shards.front().record->layout, &Split::cuts,
                               &Placement::split);
  };
  return leaves_call(partial.id().role) && !partial.of_expert &&
         std::ranges::any_of(in.candidate.tensors(), is_sharded_weight);
}

}  // namespace

const TensorResult& arrival_of(const CheckInput& in, const TensorResult& gradient) {
  const auto sum = [](const Shard& shard) { return shard.record->checksum; };
  const TensorResult* inner = &gradient;
  for (const TensorResult& outer : results_before(in, gradient)) {
    if (gradient.id().role != Role::output_grad || outer.id().role != Role::output_grad) break;
    // A sum also passes its gradient on unchanged, but then the outer module gets it first.
    const bool saw_it_later = outer.pair.candidate != nullptr &&
                              std::greater()(outer.pair.candidate->shards.front().record,
                                             gradient.pair.candidate->shards.front().record);
    if (in.reference.call(inner->tensor().call).parent == outer.tensor().call && saw_it_later &&
        std::ranges::equal(inner->tensor().shards, outer.tensor().shards, {}, sum, sum))
      inner = &outer;
  }
  return *inner;
}

std::vector<const TensorResult*> unreduced_before(const CheckInput& in,
                                                  const TensorResult& failed) {
  std::vector<const TensorResult*> chain;
  const TensorResult& arrived = arrival_of(in, failed);
  const Tensor* boundary = &arrived.tensor();
  bool has_partial = true;
  // Goes back over the calls' boundaries for as long as each has a partial sum.
  for (const TensorResult& result : results_before(in, arrived)) {
    const Tensor& tensor = result.tensor();
    if (result.status != Status::matched || tensor.call < 0) continue;
    if (tensor.call != boundary->call || tensor.id.role != boundary->id.role) {
      if (!std::exchange(has_partial, false)) break;
      boundary = &tensor;
    }
    const PairLayout& layout = result.layout();
    if (has_partial || !layout.candidate.partial() || layout.reference.partial()) continue;
    chain.push_back(&result);
    has_partial = true;
  }
  // A replica that is right has had its sum.
  const auto is_right = [&](const ReplicaDifference& replica) {
    return !failed.pair.replica_limit &&
           failed.pair.tolerance(replica.statistics).excess(replica.statistics) <= 1;
  };
  if (chain.empty() || std::ranges::any_of(failed.comparison.value().replicas, is_right)) return {};
  // A module that shards its result has no replicas to compare. It then lacks most of the sum.
  const bool sharded = chain.front()->tensor().call == failed.tensor().call &&
                       failed.comparison.value().replicas.size() == 1 &&
                       failed.statistics().angle > 0.3 && !failed.layout().candidate.partial();
  if (!sharded && !replicas_differ(in.executor, failed.pair, in.alignment(failed))) chain.clear();
  return chain;
}

Finding blame_call(const CheckInput& in, const TensorResult& failed) {
  Finding finding = explain(in, failed);
  const Tensor& arrived = arrival_of(in, failed).tensor();
  finding.module = in.reference.module_of(in.reference.producer_of(arrived));
  if (const auto chain = unreduced_before(in, failed); !chain.empty()) {
    const bool own_fault = must_reduce(in, *chain.back());
    const TensorResult& partial = *(own_fault ? chain.back() : chain.front());
    const auto ranks = summed_ranks(in.alignment(partial));
    const int call = partial.tensor().call;
    finding.module = in.reference.module_of(own_fault ? call : in.reference.call(call).parent);
    finding.phase = partial.phase;
    finding.cause = Cause::missing_reduction;
    finding.evidence = {Evidence{"partial-sum-used",
                                 {{"partial", partial.id()},
                                  {"ranks", ranks},
                                  {"tensor", failed.id()},
                                  {"axis", axis_of_group(in.candidate, ranks)}}}};
  } else if (!leaves_call(failed.id().role)) {
    finding.evidence.push_back(in.reference.call(arrived.call).parent < 0
                                   ? Evidence{"around-the-model"}
                                   : Evidence{"own-code", {{"module", finding.module}}});
  }
  finding.subject = finding.module;
  return finding;
}

std::optional<Finding> skipped_call(const CheckInput& in, const TensorResult& missing) {
  const TensorId& id = missing.id();
  const auto hides_it = [&](const std::string& region) {
    return is_within(id.module, in.runs.rules.rename(region));
  };
  if (in.candidate.find_call(id.module, id.call) != nullptr ||
      std::ranges::any_of(in.candidate.info().compiled, hides_it) ||
      !in.reference.modules_with_weights().contains(id.module))
    return std::nullopt;
  Finding finding = finding_on(id, Phase::forward, in.candidate.ranks());
  finding.cause = Cause::never_ran;
  finding.evidence = {Evidence{"skipped-call"}};
  return finding;
}

std::vector<Finding> explain_gradients(const CheckInput& in,
                                       const std::function<bool(const std::string&)>& wanted) {
  const auto is_partial_gradient = [&](const Tensor* tensor) {
    const TensorResult& result = in.results.all[tensor->index];
    return tensor->id.role == Role::output_grad &&
           (!result.comparison || result.layout().candidate.partial());
  };
  std::vector<Finding> findings;
  for (const TensorResult& result : in.results.all) {
    const TensorId& id = result.id();
    if (result.status != Status::failed || id.role != Role::gradient || !wanted(id.module))
      continue;
    const CallNode* call = in.reference.find_call(id.module, 0);
    if (call == nullptr || std::ranges::none_of(call->tensors, is_partial_gradient))
      findings.push_back(explain(in, result));
  }
  return findings;
}

}  // namespace ttrace
