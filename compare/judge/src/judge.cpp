#include <algorithm>

#include "activations.h"
#include "parameters.h"
#include "tolerance/gradient_factor.h"

namespace ttrace {
namespace {

/// Why the two cannot be measured at all.
std::optional<NotJudged> obstacle(const Correspondence& runs, const TensorPair& pair) {
  const auto missing = [](Evidence reason) {
    return NotJudged{Status::missing, std::move(reason)};
  };
  if (runs.rules.ignores(pair.reference->id))
    return NotJudged{Status::excused, Evidence{"ignored"}};
  const TensorId& id = pair.reference->id;
  if (pair.candidate == nullptr && id.role == Role::gradient &&
      runs.candidate.info().pending_sync == PendingSync::declared &&
      awaits_reduction(runs.candidate, id))
    return NotJudged{Status::excused, Evidence{"reduced-later"}};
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
  } else if (!why && result.statistics().misaligned && !comparison->passes()) {
    why = {Status::missing, Evidence{"misaligned-sketches"}};
  }
  if (why) {
    result.status = why->status;
    result.reason = std::move(why->reason);
    if (why->status != Status::excused || !state.options.all_layouts) comparison.reset();
  } else if (comparison->passes()) {
    result.status = Status::matched;
    result.replica_gap = replica_gap(state, result.pair, *comparison);
    comparison->replicas = {{comparison->statistics()}};
  } else {
    result.status = Status::failed;
  }
  if (comparison) comparison->alignment = {};
}

void lower_precision(TensorResults& results, const TensorResult& result, DType dtype) {
  Allowances& allowances = results.tolerances.allowances;
  if (epsilon(dtype) <= epsilon(allowances.precision())) return;
  allowances.lower_precision(dtype);
  results.precision_drops.emplace_back(&result, dtype);
}

/// A leak on any rank of either run may reach all that comes after it.
void follow_leaks(TensorResults& results, const TensorResult& result) {
  for (const Tensor* tensor : {result.pair.reference, result.pair.candidate}) {
    if (tensor != nullptr)
      lower_precision(results, result, tensor->coarsest(&TwinDTypes::precision));
  }
}

/// So does a weight, a buffer or an input that starts with other last digits.
void follow_starting_values(TensorResults& results, const TensorResult& result) {
  if (result.phase != Phase::setup || result.status != Status::matched ||
      (result.id().step > 0 && result.id().role != Role::input) ||
      result.statistics().error <= kExactTolerance / 1024)
    return;
  const auto drops = results.precision_drops.size();
  lower_precision(results, result, results.tolerances.allowances.starting_dtype(result.pair));
  if (results.precision_drops.size() > drops && results.first_rounded_start == nullptr)
    results.first_rounded_start = &result;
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

/// Counts the allowances without which a tensor that matched would have had a tighter tolerance.
void count_allowances(JudgeState& state, const TensorResult& result, const Tolerances& before) {
  constexpr double kNoticeable = 1.1;
  if (result.status != Status::matched || result.phase < Phase::forward ||
      result.phase > Phase::gradients || is_pseudo_module(result.id().module))
    return;
  const Statistics& s = result.statistics();
  const double granted = before.computed(result.tensor())(s).error;
  std::map<Allowance, double> factors;
  if (result.phase == Phase::backward)
    factors[Allowance::kinks] = result.comparison->tolerance.error / granted;
  for (const Allowance allowance : {Allowance::dtype, Allowance::ranks, Allowance::drift,
                                    Allowance::inherited_error, Allowance::kinks}) {
    const auto others = before.allowances.without(allowance);
    if (!others) continue;
    Tolerances tighter = before;
    tighter.allowances = *others;
    factors[allowance] =
        std::max(factors[allowance], granted / tighter.computed(result.tensor())(s).error);
  }
  for (const auto& [allowance, factor] : factors) {
    if (!(factor > kNoticeable)) continue;
    AllowanceUse& use = state.results.allowances_used[allowance];
    use = {use.tensors + 1, std::max(use.factor, factor)};
  }
}

}  // namespace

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

TensorResults judge_tensors(const Correspondence& runs, const Tolerances& tolerances,
                            const TensorResults* previous, const JudgeOptions& options,
                            Executor& executor) {
  TensorResults results{&runs.reference, tolerances};
  results.all.reserve(runs.reference.tensors().size());  // Results are pointed to.
  if (previous != nullptr) {
    results.layouts = previous->layouts;
    results.tolerances.allowances.lower_precision(previous->tolerances.allowances.precision());
    results.gradient_replica_gap = previous->gradient_replica_gap;
    if (!options.isolated)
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
    const bool on_twins = results.tolerances.allowances.on_twins();
    if (on_twins) follow_leaks(results, result);
    if (is_backward(id.role)) activations.begin_backward();
    const Tolerances before = results.tolerances;
    if (auto why = obstacle(runs, result.pair)) {
      conclude(state, result, std::move(why));
    } else if (is_pseudo_module(id.module) && id.role == Role::output) {
      conclude(state, result, judge_topk_or_mask(state, result));
    } else if (is_activation(id.role)) {
      conclude(
          state, result,
          activations.judge(result, diverged && !options.isolated ? hurried : Search::thorough));
    } else {
      conclude(state, result, parameters.judge(result));
    }
    count_allowances(state, result, before);
    if (on_twins) follow_starting_values(results, result);
    // What follows a waived finding, or a tensor that may yet be excused, is still judged in full.
    diverged |= result.status == Status::failed && !runs.rules.has_waivers() &&
                is_floating(tensor->dtype()) && !is_pseudo_module(id.module);
  }
  // The norm comes before the gradients that it clips, and they bound it more tightly.
  for (TensorResult& result : results.all) {
    if (result.id().role == Role::grad_norm && result.status == Status::matched)
      conclude(state, result, parameters.judge(result));
  }
  allow_second_factor(state);
  judge_replicas(state, previous);
  return results;
}

}  // namespace ttrace
