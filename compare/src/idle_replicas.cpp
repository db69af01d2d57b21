#include "idle_replicas.h"

#include <fmt/format.h>

#include <algorithm>

#include "scan.h"
#include "ttrace/trace.h"

namespace ttrace {
namespace {

/// The ranks that hold some of the weight, and nothing of the other tensor.
std::set<int> ranks_without(const Tensor& weight, const Tensor* other) {
  std::set<int> ranks;
  for (const Shard& shard : weight.shards) {
    if (shard.record->range.size() > 0) ranks.insert(shard.rank);
  }
  if (other == nullptr) return ranks;
  for (const Shard& shard : other->shards) ranks.erase(shard.rank);
  return ranks;
}

}  // namespace

/// A sharded optimizer leaves each rank only some parameters, or ranges of them. So a gap counts
/// only beside a rank that has no gap at all.
std::vector<Finding> idle_replicas(const Step& step, Role role) {
  struct Gap {
    const Outcome* outcome;
    std::set<int> ranks;
  };
  std::vector<Gap> gaps;
  std::set<int> partial;
  for (const Outcome& outcome : step.outcomes) {
    if (outcome.id().role != role || outcome.question.candidate == nullptr) continue;
    const Tensor* weight = step.candidate.find(outcome.id(), Role::weight);
    if (weight == nullptr) continue;
    for (const Shard& shard : outcome.question.candidate->shards) {
      if (shard.record->flat) partial.insert(shard.rank);
    }
    auto ranks = ranks_without(*weight, outcome.question.candidate);
    partial.insert(ranks.begin(), ranks.end());
    if (!ranks.empty() && outcome.state == Outcome::State::matched)
      gaps.push_back({&outcome, std::move(ranks)});
  }

  std::vector<Finding> findings;
  for (auto& [outcome, ranks] : gaps) {
    const TensorId& id = outcome->id();
    const auto& shards = outcome->question.candidate->shards;
    const auto complete = std::ranges::find_if(
        shards, [&](const Shard& shard) { return !partial.contains(shard.rank); });
    // A rank needs no gradient of its own if it is sent the right result.
    const Tensor* update = step.candidate.find(id, Role::update);
    const Outcome* updated = update != nullptr ? step.find(update->id) : nullptr;
    if (role == Role::gradient && updated != nullptr && updated->state == Outcome::State::matched) {
      for (const Shard& shard : update->shards) ranks.erase(shard.rank);
    }
    if (complete == shards.end() || ranks.empty() || is_zero(outcome->tensor().shards)) continue;
    const std::vector idle(ranks.begin(), ranks.end());
    findings.push_back(
        {.module = id.module,
         .phase = outcome->phase,
         .step = id.step,
         .ranks = idle,
         .cause = Cause::never_ran,
         .subject = parameter_name(id),
         .tensor = to_string(id),
         .evidence = {fmt::format("there is no {} for it on {}, as there is on rank {}",
                                  to_string(role), describe_ranks(idle), complete->rank)},
         .explanation =
             role == Role::gradient
                 ? "on some ranks it is frozen, cut off from the loss, or not reduced"
                 : "on some ranks no optimizer stepped it, so its replicas drift apart"});
  }
  return findings;
}

bool leaves_replicas_behind(const Step& step) {
  bool behind = false;
  for (const Tensor* update : step.candidate.tensors()) {
    if (update->id.role != Role::update) continue;
    if (std::ranges::any_of(update->shards, [](const Shard& shard) { return shard.record->flat; }))
      return false;
    const Tensor* weight = step.candidate.find(update->id, Role::weight);
    behind = behind || (weight != nullptr && !ranks_without(*weight, update).empty());
  }
  return behind;
}

}  // namespace ttrace
