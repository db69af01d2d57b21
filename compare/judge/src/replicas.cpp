// Replicas do the same arithmetic on the same values, so they agree far better with each other than
// with the reference.

#include <algorithm>

#include "judge_state.h"

namespace ttrace {
namespace {

bool is_mean_over_ranks(const InferredLayout& layout) {
  return layout.source != LayoutSource::rule &&
         std::ranges::any_of(layout.factors, [](const InferredLayout::Factor& factor) {
           return factor.split.kind == Split::Kind::mean;
         });
}

void fail_replicas(JudgeState& state, TensorResult& result, const PairLayout& layout,
                   double limit) {
  result.pair.replica_limit = limit;
  result.comparison = state.aligner.compare(result.pair, layout);
  result.replica_gap = replica_gap(state, result.pair, result.comparison.value());
  result.comparison.value().alignment = {};
  result.status = Status::failed;
}

/// Ranks' losses over different tokens are each near the reference's, and their mean far nearer.
bool fits_other_layout(JudgeState& state, TensorResult& result, double limit) {
  if (!is_activation(result.id().role)) return false;
  TensorPair strict = result.pair;
  strict.tolerance = [bound = result.replica_gap / 4](const Statistics&) {
    return Tolerance{bound, INFINITY, INFINITY};
  };
  const auto found = state.aligner.search(strict, Search::thorough);
  if (!passes(found) || replica_gap(state, strict, *found) > limit) return false;
  result.comparison = state.aligner.compare(result.pair, found->layout);
  result.comparison.value().alignment = {};
  result.replica_gap = 0;
  return true;
}

/// A mean over the ranks also passes if one replica is wrong and the others dilute it. But then
/// those are nearer to the reference than the mean is. Returns their layout.
std::optional<PairLayout> replicas_behind_mean(JudgeState& state, const TensorResult& result,
                                               const TensorResults* previous, double limit) {
  if (!is_activation(result.id().role) || !is_mean_over_ranks(result.layout().candidate) ||
      result.statistics().error <= limit)
    return std::nullopt;
  TensorId id = result.id();
  --id.step;
  const TensorResult* before = previous != nullptr ? previous->find(id) : nullptr;
  if (before != nullptr && before->comparison && is_mean_over_ranks(before->layout().candidate))
    return std::nullopt;
  PairLayout layout = result.layout();
  for (auto& [size, split] : layout.candidate.factors) {
    if (split.kind == Split::Kind::mean) split = {};
  }
  const auto apart = state.aligner.compare(result.pair, layout);
  const auto is_nearer = [&](const ReplicaDifference& replica) {
    return 4 * replica.statistics.error < result.statistics().error;
  };
  return apart && std::ranges::any_of(apart->replicas, is_nearer) ? std::optional(layout)
                                                                  : std::nullopt;
}

/// Differing gradients are the effect of the first activations whose replicas come near the limit.
void fail_origins(JudgeState& state, const TensorResult& gradient, double limit) {
  for (TensorResult& result : std::span(state.results.all).first(gradient.index())) {
    if (result.status == Status::matched && result.tensor().call >= 0 &&
        result.phase != Phase::setup && result.replica_gap > limit / 2)
      fail_replicas(state, result, result.layout(), limit / 2);
  }
}

}  // namespace

double replica_gap(JudgeState& state, const TensorPair& pair, const Comparison& comparison) {
  TensorPair replicas = pair;
  replicas.replica_limit = 1;
  Alignment apart;
  // Microbatches are no replicas, even if a tensor is about the same in all of them.
  const bool merged = is_activation(pair.reference->id.role) && pair.rows == nullptr &&
                      comparison.layout.batch.kind == BatchLayout::Kind::same;
  if (merged && most_replicas(comparison.alignment.candidate) > 1) {
    for (const auto& shards : state.runs.samples.candidate.group(*pair.candidate)) {
      if (auto assembly = assemble(shards, comparison.layout.candidate))
        apart.candidate.push_back(std::move(*assembly));
    }
  }
  const auto among =
      compare_replicas(state.executor, replicas, merged ? apart : comparison.alignment);
  return among ? among->statistics().error : 0;
}

void judge_replicas(JudgeState& state, const TensorResults* previous) {
  TensorResults& results = state.results;
  double gap = 0;
  std::optional<Phase> failed;
  for (TensorResult& result : results.all) {
    if (result.status == Status::failed && !failed) return;
    if (failed && result.phase != *failed) return;
    const Role role = result.id().role;
    // An update is compared in some of its elements only, and its master shows the same.
    if (result.status != Status::matched || !is_floating(result.tensor().dtype()) ||
        role == Role::update || is_pseudo_module(result.id().module))
      continue;
    // An optimizer can make anything of a small gap between gradients.
    if (result.phase == Phase::setup ||
        (role > Role::grad_norm && (results.gradient_replica_gap > 0 || gap > 0))) {
      gap = std::max(gap, result.replica_gap);
      continue;
    }
    if (result.replica_gap == 0 && !is_mean_over_ranks(result.layout().candidate)) continue;
    const double limit =
        state.tolerances.replica_limit(result.tensor(), result.statistics().count, gap);
    if (const auto layout = replicas_behind_mean(state, result, previous, limit)) {
      fail_replicas(state, result, *layout, limit);
    } else if (result.replica_gap > limit && !fits_other_layout(state, result, limit)) {
      if (role == Role::gradient && !failed) fail_origins(state, result, limit);
      fail_replicas(state, result, result.layout(), limit);
    }
    if (result.status == Status::failed) {
      failed = result.phase;
      continue;
    }
    gap = std::max(gap, result.replica_gap);
    if (role == Role::gradient)
      results.gradient_replica_gap = std::max(results.gradient_replica_gap, result.replica_gap);
  }
}

}  // namespace ttrace
