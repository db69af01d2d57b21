#include "parameters.h"

#include <algorithm>
#include <cmath>

#include "measure/scan.h"

namespace ttrace {

/// A parameter has one layout for all its tensors. The first of them that is not constant fixes it.
void ParameterJudge::compare(TensorResult& result, ToleranceOf tolerance) {
  TensorPair& pair = result.pair;
  LayoutMap& layouts = state_.results.layouts;
  const std::string name = parameter_name(result.id());
  pair.tolerance = std::move(tolerance);
  pair.options.rows_are_dim0 = true;
  pair.may_be_padded = layouts.padded_parameters.contains(name);
  if (const auto known = layouts.by_parameter.find(name); known != layouts.by_parameter.end()) {
    result.comparison = state_.aligner.compare(pair, known->second);
    return;
  }
  result.comparison = state_.search(pair, Search::thorough);
  if (result.id().role == Role::weight && !passes(result.comparison)) allow_for_padding(result);
  if (!result.comparison || is_constant(state_.executor, result.tensor())) return;
  PairLayout& layout = layouts.by_parameter[name] = result.layout();
  layout.reference.positions = free_positions(pair.reference->shards);
  layout.candidate.positions = free_positions(pair.candidate->shards, layout.candidate.source);
}

void ParameterJudge::allow_for_padding(TensorResult& result) {
  TensorPair padded = result.pair;
  padded.may_be_padded = true;
  auto found = state_.search(padded, Search::thorough);
  if (!found) return;
  const Shape& ours = found->alignment.reference.front().shape;
  const Shape& theirs = found->alignment.candidate.front().shape;
  // Padding must not stand in for a replica that is wrong. So where the shapes also fit without
  // it, only rows that have nothing in common with the reference's count as padding.
  if (result.comparison &&
      !(found->passes() && result.statistics().angle > 0.5 && ours.at(0) != theirs.at(0)))
    return;
  LayoutMap& layouts = state_.results.layouts;
  for (std::size_t dim = 0; dim < ours.size(); ++dim) {
    if (ours[dim] != theirs[dim]) layouts.paddings.emplace(ours[dim], theirs[dim]);
  }
  layouts.padded_parameters.insert(parameter_name(result.id()));
  result.pair = std::move(padded);
  result.comparison = std::move(found);
}

/// The norm by which a weight may have drifted, or nothing if this is its starting value.
std::optional<double> ParameterJudge::drift_allowed(TensorId id) {
  if (id.step == 0) return std::nullopt;
  if (previous_ == nullptr) {
    // Each step that was not traced may have gone the other way, by about as much as this one.
    const Tensor* update = reference_.find(id, Role::update);
    if (update == nullptr) return std::nullopt;
    double squares = 0;
    for (const Shard& shard : update->shards) {
      if (!shard.record->missing.empty()) continue;
      const Shape& shape = shard.record->shape;
      const Assembly alone{
          shape, {{whole_tile(shape).region, shard.record->range, {{.terms = {{shard}}}}}}};
      const auto own =
          measure(state_.executor, Alignment::of(alone, alone), {.rows_are_dim0 = true});
      squares += std::pow(own.front().statistics.reference_norm, 2);
    }
    return 2 * id.step * std::sqrt(squares);
  }
  const auto& layouts = state_.results.layouts.by_parameter;
  const auto known = layouts.find(parameter_name(id));
  const auto moved =
      compare_with_last_step(state_.executor, *previous_->reference, reference_, id,
                             known == layouts.end() ? InferredLayout{} : known->second.reference);
  --id.step;
  const Statistics* before = previous_->statistics(id, Role::master);
  if (before == nullptr) before = previous_->statistics(id, Role::weight);
  return Allowances::carried_difference(before) +
         (moved && !moved->passes() ? share_of_movement(id) * moved->statistics().difference_norm
                                    : 0);
}

double ParameterJudge::share_of_movement(const TensorId& id) {
  const bool untraced_update = previous_->statistics(id, Role::gradient) != nullptr &&
                               previous_->statistics(id, Role::master) == nullptr;
  if (untraced_update) return Allowances::share_of_movement(std::nullopt, 0);
  if (!share_of_movement_) share_of_movement_ = previous_->share_of_movement();
  return *share_of_movement_;
}

void ParameterJudge::judge_weight(TensorResult& result) {
  const auto drift = drift_allowed(result.id());
  compare(result,
          drift ? Tolerances::bounded(*drift, Allowances::storage_dtype(result.pair))
                : Tolerances::given(state_.tolerances.allowances.starting_dtype(result.pair)));
  if (passes(result.comparison) && drift && result.tensor().shard_shape().size() > 1)
    state_.tolerances.allowances.add_weight_drift(result.statistics());
}

/// Turns the candidate's loss scale into the reference's.
double ParameterJudge::gradient_scale() const {
  return reference_.info().loss_scale.value_or(1) /
         state_.runs.candidate.info().loss_scale.value_or(1);
}

/// A bias's gradient sums the terms that its weight's does, without the input as a factor. They
/// can cancel entirely, as a key bias's do, and leave round-off alone.
void ParameterJudge::judge_gradient(TensorResult& result) {
  const TensorId& id = result.id();
  const NameRole role = reference_.info().role_of(NameOf::weight, id.path);
  const std::size_t dims = result.tensor().shard_shape().size();
  result.pair.options.scale = gradient_scale();
  if (role == NameRole::bias && dims == 1)
    result.pair.options.element_floor = element_sizes_[id.module] / 2;
  const auto& sums = reference_.info().coarse_sums;
  const double terms = dims == 1 && sums.contains(id.module) ? sums.at(id.module) : 0;
  const DType summed_in =
      state_.tolerances.allowances.on_twins() ? DType::f64 : reference_.coarsest_dtype(false);
  compare(result,
          state_.tolerances.computed(result.tensor(), 1, running_sum_noise(summed_in, terms)));
  if (!passes(result.comparison) && awaits_reduction(state_.runs.candidate, id)) {
    TensorPair own = result.pair;
    own.may_be_partial = true;
    if (auto found = state_.aligner.search(own, Search::thorough); passes(found)) {
      result.pair = std::move(own);
      result.comparison = std::move(found);
    }
  }
  if (!result.comparison) return;
  const Statistics& s = result.statistics();
  gradients_ +=
      {.dd = std::pow(s.angle * s.reference_norm, 2), .rr = std::pow(s.reference_norm, 2)};
  gradient_elements_ += s.count;
  if (role != NameRole::weight) return;
  const CallNode* call = reference_.find_call(id.module, 0);
  const Statistics* input = call != nullptr && !call->tensors.empty() && dims > 1
                                ? state_.results.statistics(call->tensors.front()->id)
                                : nullptr;
  const bool has_input = input != nullptr && input->reference_rms() > 0;
  element_sizes_[id.module] = s.reference_rms() / (has_input ? input->reference_rms() : 1);
}

/// Clipping gives all gradients the norm's error as a factor, so only their direction is evidence.
void ParameterJudge::judge_norm(TensorResult& result) {
  Tolerances& tolerances = state_.tolerances;
  const double error = std::sqrt(gradients_.dd / gradients_.rr);
  result.pair.tolerance = std::isfinite(error)
                              ? tolerances.norm(result.tensor(), error, gradient_elements_)
                              : tolerances.computed(result.tensor());
  result.comparison = state_.aligner.compare(result.pair, {});
  if (passes(result.comparison)) tolerances.allowances.add_clipping_error(result.statistics());
}

void ParameterJudge::judge_master(TensorResult& result) {
  const TensorId& id = result.id();
  TensorId earlier = id;
  --earlier.step;
  const Statistics* before = previous_ != nullptr ? previous_->statistics(earlier) : nullptr;
  const double allowed =
      update_differences_[parameter_name(id)] +
      Allowances::carried_difference(state_.results.statistics(id, Role::weight)) +
      Allowances::carried_difference(before);
  DType dtype = Allowances::storage_dtype(result.pair);
  // In the first step, the master copy may have had digits that the weight lacked.
  if (const Tensor* weight = reference_.find(id, Role::weight);
      before == nullptr && weight != nullptr)
    dtype = coarser(dtype, weight->rounded_to());
  compare(result, Tolerances::bounded(allowed, dtype));
}

/// In exact mode, whether the gradient's terms have cancelled, as a key bias's do. The optimizer
/// then makes its state and its update of nothing but round-off.
bool ParameterJudge::follows_round_off(const TensorId& id) const {
  const Statistics* gradient = state_.results.statistics(id, Role::gradient);
  return state_.tolerances.allowances.is_exact() && gradient != nullptr &&
         gradient->error <= kExactTolerance &&
         gradient->difference_norm > gradient->reference_norm / 100;
}

std::optional<NotJudged> ParameterJudge::judge(TensorResult& result) {
  const Tolerances& tolerances = state_.tolerances;
  switch (result.id().role) {
    case Role::update: return judge_update(result);
    case Role::weight: judge_weight(result); break;
    case Role::gradient: judge_gradient(result); break;
    case Role::master: judge_master(result); break;
    case Role::state: {
      const Statistics* gradient = state_.results.statistics(result.id(), Role::gradient);
      if (follows_round_off(result.id()))
        return NotJudged{Status::excused, Evidence{"update-of-noise"}};
      compare(result,
              tolerances.computed(result.tensor(), Allowances::state_amplification(gradient),
                                  Allowances::state_noise(gradient)));
      break;
    }
    case Role::buffer:
      result.pair.tolerance =
          result.id().step == 0
              ? Tolerances::given(tolerances.allowances.starting_dtype(result.pair))
              : tolerances.computed(result.tensor());
      result.comparison = state_.search(result.pair, Search::thorough);
      break;
    default: judge_norm(result);
  }
  return std::nullopt;
}

}  // namespace ttrace
