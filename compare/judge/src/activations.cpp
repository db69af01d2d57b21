#include "activations.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <ranges>

#include "tolerance/gradient_factor.h"

namespace ttrace {
namespace {

/// With fewer elements, a tensor's error says too little about those after it.
constexpr std::int64_t kLarge = 32;
constexpr int kMaxUnsubstituted = 6;
/// Masks fill with 1,000 or more. Between a quarter of its limit and the limit there is then a gap.
constexpr std::array kFillLimits = {900.0, 9000.0, 1e7};
/// Below this RMS, a tensor has too few fill values to outweigh the rest.
constexpr double kMinFilledRms = 30;

/// Over how many ranks the candidate has cut the tensor.
int slices_of(const TensorResult& result) {
  int slices = 1;
  for (const auto& [size, split] : result.layout().candidate.factors)
    slices *= split.cuts() ? size : 1;
  for (const auto& [at, split] : result.pair.candidate->shards.front().record->layout)
    slices *= split.cuts() ? at.size : 1;
  return slices;
}

}  // namespace

const ExpertRows* ActivationJudge::inherited_rows(int call) const {
  for (; call >= 0; call = reference_.call(call).parent) {
    if (const auto found = rows_.find(call); found != rows_.end()) return found->second;
  }
  return nullptr;
}

/// A call's first input settles whether it gets samples or routed tokens. Rows in any order would
/// excuse a shuffle, so that is tried only for experts and where no batch dim can be found.
void ActivationJudge::judge_first_input(TensorResult& result, Search mode) {
  const int call = result.tensor().call;
  result.comparison = state_.search(result.pair, mode);
  if (passes(result.comparison) || reference_.call(call).parent < 0) return;

  // Rows that a router has sorted add up as those of concatenated samples do.
  if (result.comparison && result.layout().batch.kind == BatchLayout::Kind::concatenated)
    result.comparison.reset();
  if (result.pair.rows == nullptr && result.comparison && !result.of_expert) return;
  auto rows = ExpertRows::match(reference_.call(call),
                                state_.runs.candidate.call(result.pair.candidate->call));
  if (!rows) return;
  auto owned = std::make_unique<const ExpertRows>(std::move(*rows));
  TensorPair routed = result.pair;
  routed.rows = state_.results.expert_rows.emplace_back(std::move(owned)).get();
  auto found = state_.search(routed, mode);
  if (!found || (result.comparison && !found->passes())) return;
  rows_[call] = routed.rows;
  result.pair = std::move(routed);
  result.comparison = std::move(found);
}

void ActivationJudge::begin_backward() {
  if (gradient_factor_) return;
  Allowances& allowances = state_.tolerances.allowances;
  int output_slices = 1;
  // The outputs that end the forward pass are those that the loss is made of.
  for (const TensorResult& result : state_.results.all | std::views::reverse) {
    if (is_backward(result.id().role) || is_pseudo_module(result.id().module)) continue;
    if (result.id().role != Role::output) break;
    if (result.status != Status::matched || !is_floating(result.tensor().dtype()) ||
        result.statistics().count < kLarge)
      continue;
    if (!state_.options.isolated || !result.was_substituted())
      allowances.add_loss_error(result.statistics());
    if (reference_.call(result.tensor().call).parent < 0)
      output_slices = std::max(output_slices, slices_of(result));
  }
  gradient_factor_ = find_gradient_factor(output_slices);
  allowances.add_gradient_factor(*gradient_factor_, state_.tolerances.dtype());
}

/// The first gradient that is not zero shows it.
double ActivationJudge::find_gradient_factor(int output_slices) const {
  const double usual = usual_gradient_factor(state_.runs);
  for (const Tensor* tensor : reference_.tensors()) {
    const Tensor* other = state_.runs.partner(*tensor);
    if (!is_backward(tensor->id.role) || other == nullptr || !tensor->missing().empty() ||
        !other->missing().empty() || element_count(tensor->shard_shape()) < 2) {
      continue;
    }
    TensorPair pair{
        tensor, other, {.scale = 1 / usual}, fixed_tolerance(0), inherited_rows(tensor->call)};
    auto found = state_.aligner.search(pair, Search::closest);
    if (!found || found->statistics().reference_norm == 0) continue;
    const auto ratio = [&] {
      return found->statistics().candidate_norm / found->statistics().reference_norm;
    };
    // The candidate's norm is computed from the difference, and lost if it is far smaller.
    for (int tries = 0; tries < 4 && ratio() < 0x1p-6; ++tries) {
      pair.options.scale *= 0x1p10;
      found = state_.aligner.search(pair, Search::closest).value_or(*found);
    }
    return nearest_gradient_factor(state_.runs, output_slices, ratio() / pair.options.scale);
  }
  return usual;
}

/// Nothing has gone the other way in a call whose own code gave both runs the same bits. Of the
/// code around the model, the results are not on record.
bool ActivationJudge::may_have_flipped(int call) const {
  if (call < 0 || reference_.call(call).parent < 0) return true;
  const auto differs = [&](const CallNode& node, Role role) {
    return std::ranges::any_of(node.tensors, [&](const Tensor* tensor) {
      const Statistics* s = state_.results.statistics(tensor->id);
      return tensor->id.role == role && (s == nullptr || s->error > 0);
    });
  };
  const CallNode& node = reference_.call(call);
  return differs(node, Role::output) || std::ranges::any_of(node.children, [&](int child) {
           return differs(reference_.call(child), Role::input);
         });
}

void ActivationJudge::allow_for_kinks(TensorResult& result, Search mode) {
  Allowances& allowances = state_.tolerances.allowances;
  const int call = reference_.producer_of(result.tensor());
  const std::string module = reference_.module_of(call);
  if (allowances.forward_error() == 0 || allowances.is_exact() ||
      !reference_.info().kinks.contains(module) || !may_have_flipped(call))
    return;
  TensorPair pair = result.pair;
  pair.tolerance = state_.tolerances.at_kink(pair.tolerance,
                                             reference_.info().elementwise_kinks.contains(module));
  if (passes(result.comparison)) {
    // The plain tolerance has found its layout, but this is the one that it had to meet.
    result.comparison->tolerance = pair.tolerance(result.statistics());
    allowances.add_kink_row(result.statistics());
    return;
  }
  auto found = state_.search(pair, mode);
  if (!passes(found)) return;
  allowances.add_kink_jumps(found->statistics(), state_.tolerances.kink(found->statistics().count));
  result.pair = std::move(pair);
  result.comparison = std::move(found);
}

/// A mask such as -1e9 is nearly all of its tensor's norm, so the rest must also match on its own.
void ActivationJudge::look_past_fills(TensorResult& result, Search mode) {
  const Statistics all = result.statistics();
  if (!is_floating(result.tensor().dtype()) || all.sketch_width > 0 ||
      all.reference_norm < kFillLimits.front() || all.reference_rms() < kMinFilledRms) {
    return;
  }
  TensorPair pair = result.pair;
  const auto below = [&](double limit) {
    pair.options.fill_limit = limit;
    return state_.aligner.compare(pair, result.layout()).value();
  };
  // A few rows show most tensors to be large throughout, which spares them a second pass.
  pair.options.probe = true;
  if (below(kFillLimits.front()).statistics().reference_rms() > all.reference_rms() / 3) return;
  pair.options.probe = false;
  for (const double limit : kFillLimits) {
    const Comparison unfilled = below(limit);
    const Statistics& rest = unfilled.statistics();
    if (rest.reference_norm > all.reference_norm / 10) return;
    if (rest.count == 0 || below(limit / 4).statistics().count != rest.count) continue;
    pair.options.fill_limit = limit;
    result.comparison = unfilled.passes() ? unfilled : state_.search(pair, mode).value_or(unfilled);
    result.pair = std::move(pair);
    return;
  }
}

/// A wrong tensor that is passed on unchanged keeps the layout that it was first given.
void ActivationJudge::keep_failed_layout(TensorResult& result) {
  if (!result.comparison || result.comparison->passes() || result.pair.rows != nullptr) return;
  std::string values;
  for (const Tensor* tensor : {result.pair.reference, result.pair.candidate}) {
    for (const Shard& shard : tensor->shards)
      values += std::to_string(shard.record->checksum) + to_string(shard.record->layout) + " ";
  }
  const auto [known, added] = failed_.try_emplace(values, result.layout());
  if (added) return;
  if (auto found = state_.aligner.compare(result.pair, known->second))
    result.comparison = std::move(found);
}

/// A wrong gradient cannot show its own layout, but it is cut as its activation was.
void ActivationJudge::follow_forward_layout(TensorResult& result) const {
  if (!result.comparison || result.comparison->passes()) return;
  const TensorResult* forward = state_.results.find(activation_of(result.id()));
  if (forward == nullptr || !forward->comparison) return;
  PairLayout layout = result.layout();
  layout.candidate = forward->layout().candidate;
  const auto& factors = layout.candidate.factors;
  if (factors.empty() ||
      !std::ranges::all_of(factors, &Split::cuts, &InferredLayout::Factor::split))
    return;
  if (auto found = state_.aligner.compare(result.pair, layout))
    result.comparison = std::move(found);
}

/// Isolated tolerances hold as long as errors are kept from travelling. A sum that is still to be
/// reduced, or a tensor that could not be overwritten, passes its error on by one more module.
void ActivationJudge::follow_isolation(const TensorResult& result) {
  if (!state_.options.isolated || !result.comparison || !result.can_be_substituted()) return;
  const auto replaced = [](const Shard& shard) { return shard.record->replaced.has_value(); };
  if (std::ranges::any_of(result.pair.candidate->shards, replaced)) {
    unsubstituted_ = 0;
  } else if (result.statistics().error > 0 && ++unsubstituted_ > kMaxUnsubstituted) {
    state_.tolerances.allowances.leave_isolation();
  }
}

/// What is computed at padded positions is arbitrary, and so is where a router sends it. Among an
/// expert's rows, those cannot be told from the others.
bool ActivationJudge::has_routed_padding(const TensorResult& result) const {
  if (!padding_differs_ || !result.of_expert) return false;
  const CallNode& call = reference_.call(result.tensor().call);
  const TensorResult& first = state_.results.all[call.tensors.front()->index];
  return &first == &result || first.status != Status::matched;
}

std::optional<NotJudged> ActivationJudge::judge(TensorResult& result, Search mode) {
  const Tensor& tensor = result.tensor();
  TensorPair& pair = result.pair;
  const bool backward = is_backward(tensor.id.role);
  pair.options.scale = backward ? 1 / gradient_factor_.value() : 1;
  pair.tolerance = result.phase == Phase::setup
                       ? Tolerances::given(state_.tolerances.allowances.starting_dtype(pair))
                       : state_.tolerances.computed(tensor);
  pair.options.element_floor = Allowances::subnormal_floor(pair);
  if (result.phase == Phase::forward && element_count(tensor.shard_shape()) == 1)
    pair.options.floor = scalar_floor_;

  pair.rows = inherited_rows(tensor.call);
  if (reference_.call(tensor.call).tensors.front() == &tensor && tensor.id.role == Role::input) {
    judge_first_input(result, mode);
  } else {
    result.comparison = state_.search(pair, mode);
  }
  if (backward) {
    if (result.comparison) allow_for_kinks(result, mode);
    follow_forward_layout(result);
  } else {
    if (passes(result.comparison)) look_past_fills(result, mode);
    keep_failed_layout(result);
  }
  follow_isolation(result);
  if (!passes(result.comparison)) {
    // Where the padding begins along that dim is not known, and what is computed there is
    // arbitrary.
    if (result.comparison && result.layout().batch.trimmed &&
        5 * result.statistics().clean_rows >= result.statistics().rows)
      return NotJudged{Status::missing, Evidence{"unknown-padding"}};
    return has_routed_padding(result)
               ? std::optional(NotJudged{Status::missing, Evidence{"routed-padding"}})
               : std::nullopt;
  }
  padding_differs_ |= result.layout().batch.positions.has_value();
  const Statistics& s = result.statistics();
  if (s.count >= kLarge && is_floating(tensor.dtype())) {
    Allowances& allowances = state_.tolerances.allowances;
    if (!state_.options.isolated || !result.was_substituted()) allowances.add_inherited_error(s);
    if (!backward) allowances.add_forward_error(s);
    scalar_floor_ = s.reference_norm / static_cast<double>(s.count);
  }
  return std::nullopt;
}

}  // namespace ttrace
