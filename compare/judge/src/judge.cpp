#include <algorithm>

#include "activations.h"
#include "parameters.h"
#include "tolerance/gradient_factor.h"

namespace ttrace {
namespace {

Phase phase_of(const Tensor& tensor) {
  switch (tensor.id.role) {
    case Role::weight:
    case Role::buffer: return Phase::setup;
    case Role::input: return tensor.call == 0 ? Phase::setup : Phase::forward;
    case Role::output: return Phase::forward;
    case Role::output_grad:
    case Role::input_grad: return Phase::backward;
    case Role::gradient: return Phase::gradients;
    default: return Phase::optimizer;
  }
}

/// Why the two cannot be measured at all.
std::optional<NotJudged> obstacle(const Correspondence& runs, const TensorPair& pair) {
  const auto missing = [](Evidence reason) {
    return NotJudged{Status::missing, std::move(reason)};
  };
  if (runs.rules.ignores(pair.reference->id))
    return NotJudged{Status::excused, Evidence{"ignored"}};
  if (pair.candidate == nullptr) return missing(Evidence{"no-partner"});
  for (const Tensor* tensor : {pair.reference, pair.candidate}) {
    if (const auto why = tensor->missing(); !why.empty())
      return missing(Evidence{"not-captured", {{"why", why}}});
  }
  const DType ours = pair.reference->dtype();
  const DType theirs = pair.candidate->dtype();
  if (is_floating(ours) != is_floating(theirs))
    return missing(Evidence{"other-dtype", {{"reference", ours}, {"candidate", theirs}}});
  if (is_activation(pair.reference->id.role) && !runs.samples.complete())
    return missing(Evidence{"other-samples"});
  return std::nullopt;
}

/// Gives a result its status, and drops what later stages do not need.
void conclude(JudgeState& state, TensorResult& result, std::optional<NotJudged> why = {}) {
  auto& comparison = result.comparison;
  const auto has_values = [](const Shard& shard) { return shard.record->bytes() > 0; };
  if (!why && !comparison) {
    why = {Status::missing, Evidence{"no-layout",
                                     {{"candidate", result.pair.candidate->shard_shape()},
                                      {"reference", result.tensor().shard_shape()}}}};
  } else if (!why && result.statistics().count == 0 &&
             std::ranges::any_of(result.tensor().shards, has_values)) {
    why = {Status::missing, Evidence{"no-overlap"}};
  }
  if (why) {
    result.status = why->status;
    result.reason = std::move(why->reason);
    if (why->status != Status::excused || !state.options.all_layouts) comparison.reset();
  } else if (comparison->passes()) {
    result.status = Status::matched;
    TensorPair replicas = result.pair;
    replicas.replica_limit = 1;
    if (const auto among = compare_replicas(state.executor, replicas, comparison->alignment))
      result.replica_gap = among->statistics().error;
    comparison->replicas = {{comparison->statistics()}};
  } else {
    result.status = Status::failed;
  }
  if (comparison) comparison->alignment = {};
}

/// Tries the failed activation gradients again, if all else matches.
void allow_second_factor(JudgeState& state) {
  bool has_gradients = false;
  for (const TensorResult& result : state.results.all) {
    if (result.status == Status::failed && result.phase != Phase::backward) return;
    has_gradients |= result.phase == Phase::gradients && result.status == Status::matched;
  }
  if (!has_gradients) return;
  for (TensorResult& result : state.results.all) {
    for (const double factor : second_gradient_factors(state.runs.samples)) {
      if (result.status != Status::failed) break;
      TensorPair pair = result.pair;
      pair.options.scale *= factor;
      auto found = state.search(pair, Search::thorough);
      if (!passes(found)) continue;
      result.pair = std::move(pair);
      result.comparison = std::move(found);
      conclude(state, result);
    }
    if (result.status == Status::failed) return;
  }
}

/// Replicas do the same arithmetic on the same values, so they agree far better with each other
/// than with the reference. If their gradients do not, their weights diverge for good.
void fail_diverging_replicas(JudgeState& state) {
  auto& all = state.results.all;
  const double limit = std::max(epsilon(state.tolerances.dtype()), epsilon(DType::f16)) / 4;
  const auto diverges = [&](const TensorResult& result) {
    return result.phase == Phase::gradients && result.replica_gap > limit;
  };
  if (std::ranges::count(all, Status::failed, &TensorResult::status) > 0 ||
      std::ranges::none_of(all, diverges))
    return;
  for (TensorResult& result : all) {
    const double own = result.phase == Phase::gradients ? limit : limit / 2;
    if (result.replica_gap <= own || result.phase == Phase::setup ||
        result.phase == Phase::optimizer)
      continue;
    result.pair.replica_limit = own;
    result.comparison = state.aligner.compare(result.pair, result.layout());
    result.comparison.value().alignment = {};
    result.status = Status::failed;
  }
}

}  // namespace

TensorResults judge_tensors(const Correspondence& runs, const Tolerances& tolerances,
                            const TensorResults* previous, const JudgeOptions& options,
                            Executor& executor) {
  TensorResults results{&runs.reference, tolerances};
  results.all.reserve(runs.reference.tensors().size());  // Results are pointed to.
  if (previous != nullptr) {
    results.layouts = previous->layouts;
    results.tolerances.allowances.keep_jumps_of(previous->tolerances.allowances);
  }
  JudgeState state{runs, options, executor, results};
  ActivationJudge activations(state);
  ParameterJudge parameters(state, previous);
  bool diverged = options.has_diverged;
  for (const Tensor* tensor : runs.reference.tensors()) {
    const TensorId& id = tensor->id;
    TensorResult& result =
        results.all.emplace_back(TensorResult{.pair = {tensor, runs.partner(*tensor)},
                                              .phase = phase_of(*tensor),
                                              .of_expert = runs.reference.is_expert(id)});
    const Search hurried = options.all_layouts ? Search::layout : Search::quick;
    if (auto why = obstacle(runs, result.pair)) {
      conclude(state, result, std::move(why));
    } else if (is_pseudo_module(id.module) && id.role == Role::output) {
      conclude(state, result, judge_topk_or_mask(state, result));
    } else if (is_activation(id.role)) {
      activations.judge(result, diverged && !options.isolated ? hurried : Search::thorough);
      conclude(state, result);
    } else {
      conclude(state, result, parameters.judge(result));
    }
    // What follows a waived finding must still be judged in full.
    diverged |= result.status == Status::failed && !runs.rules.has_waivers();
  }
  // The norm comes before the gradients that it clips, and they bound it more tightly.
  for (TensorResult& result : results.all) {
    if (result.id().role == Role::grad_norm && result.status == Status::matched)
      conclude(state, result, parameters.judge(result));
  }
  allow_second_factor(state);
  fail_diverging_replicas(state);
  return results;
}

}  // namespace ttrace
