#include <algorithm>

#include "replicas.h"

namespace ttrace {
namespace {

/// Whether the optimizer's step should show in the weight as this rank used it before.
bool should_have_changed(const CheckInput& in, const Tensor& before, const Shard& used,
                         const Tensor& master) {
  const auto own = std::ranges::find(master.shards, used.rank, &Shard::rank);
  if (own != master.shards.end() && own->record->shape == used.record->shape &&
      !own->record->flat && !used.record->flat) {
    const Tensor left{master.id, {*own}};
    const Tensor old{before.id, {used}};
    const auto moved = compare_exactly(in.executor, &left, &old, {.source = LayoutSource::rule});
    return moved && !moved->passes();
  }
  const auto moved = compare_exactly(in.executor, &master, &before, {});
  if (!moved || moved->replicas.size() > 1) return false;
  return std::ranges::any_of(moved->replicas.front().by_rank, [&](const auto& sums) {
    return !moved->passes() && sums.first == used.rank && sums.second.dd > 0;
  });
}

}  // namespace

/// A forward pass must not use the weights from before the last update.
CheckResult check_fresh_weights(const CheckInput& in, Turn turn) {
  CheckResult checked;
  if (turn != Turn::fresh_weights || in.candidate_before == nullptr) return checked;
  const RunGraph& earlier = *in.candidate_before;
  for (const Tensor* weight : in.candidate.tensors()) {
    TensorId id = weight->id;
    id.step = earlier.step();
    const Tensor* before = id.role == Role::weight ? earlier.find(id) : nullptr;
    const Tensor* master = before != nullptr ? earlier.find(id, Role::master) : nullptr;
    if (master == nullptr || before->shards.size() != weight->shards.size() ||
        in.runs.rules.ignores(id))
      continue;
    ++checked.tested;
    std::vector<int> ranks;
    for (std::size_t i = 0; i < weight->shards.size(); ++i) {
      const Shard& used = before->shards[i];
      if (used.record->checksum == weight->shards[i].record->checksum &&
          should_have_changed(in, *before, used, *master))
        ranks.push_back(used.rank);
    }
    if (ranks.empty()) continue;
    Finding& finding = checked.findings.emplace_back(finding_on(id, Phase::optimizer, ranks));
    finding.cause = Cause::stale;
    finding.evidence = {Evidence{"stale-weight", {{"step", weight->id.step}, {"ranks", ranks}}}};
  }
  if (const auto& stale = in.candidate.info().stale_casts;
      !stale.empty() && checked.findings.empty()) {
    const int step = in.candidate.step();
    checked.findings.push_back(
        {.module = *stale.begin(),
         .phase = Phase::forward,
         .step = step,
         .ranks = in.candidate.ranks(),
         .cause = Cause::stale,
         .subject = *stale.begin(),
         .evidence = {Evidence{"stale-cast", {{"step", step}, {"more", stale.size() - 1}}}}});
  }
  return checked;
}

}  // namespace ttrace
