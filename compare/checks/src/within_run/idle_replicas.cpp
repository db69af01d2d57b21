#include <algorithm>

#include "checks/check.h"
#include "measure/scan.h"

namespace ttrace {

/// A rank that holds a weight must also get its gradient and update it. A sharded optimizer leaves
/// each rank only some parameters, or ranges of them. So a gap counts only beside a rank that has
/// no gap at all.
CheckResult check_idle_replicas(const CheckInput& in, Turn turn) {
  if (turn != Turn::gradients && turn != Turn::optimizer) return {};
  const Role role = turn == Turn::gradients ? Role::gradient : Role::update;
  std::vector<std::pair<const TensorResult*, std::set<int>>> gaps;
  std::set<int> with_gaps;
  for (const TensorResult& result : in.results.all) {
    if (result.id().role != role || result.pair.candidate == nullptr) continue;
    const Tensor* weight = in.candidate.find(result.id(), Role::weight);
    if (weight == nullptr) continue;
    for (const Shard& shard : result.pair.candidate->shards) {
      if (shard.record->flat) with_gaps.insert(shard.rank);
    }
    auto ranks = weight->ranks_without(*result.pair.candidate);
    with_gaps.insert(ranks.begin(), ranks.end());
    if (!ranks.empty() && result.status == Status::matched)
      gaps.emplace_back(&result, std::move(ranks));
  }

  std::vector<Finding> findings;
  for (auto& [result, ranks] : gaps) {
    const auto& shards = result->pair.candidate->shards;
    const auto complete = std::ranges::find_if(
        shards, [&](const Shard& shard) { return !with_gaps.contains(shard.rank); });
    // A rank needs no gradient of its own if it is sent the right result.
    const Tensor* update = in.candidate.find(result->id(), Role::update);
    const TensorResult* updated = update != nullptr ? in.results.find(update->id) : nullptr;
    if (role == Role::gradient && updated != nullptr && updated->status == Status::matched) {
      for (const Shard& shard : update->shards) ranks.erase(shard.rank);
    }
    if (complete == shards.end() || ranks.empty() || is_zero(in.executor, result->tensor().shards))
      continue;
    Finding& finding = findings.emplace_back(
        finding_on(result->id(), result->phase, std::vector(ranks.begin(), ranks.end())));
    finding.cause = Cause::never_ran;
    finding.evidence = {Evidence{"idle-replicas",
                                 {{"gradient", role == Role::gradient},
                                  {"ranks", finding.ranks},
                                  {"other", complete->rank}}}};
  }
  return {std::move(findings)};
}

}  // namespace ttrace
