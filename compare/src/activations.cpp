#include "activations.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <ranges>

#include "counterparts.h"
#include "gradient_factor.h"

namespace ttrace {
namespace {

constexpr std::int64_t kLarge = 32;
constexpr int kMostUnsubstituted = 6;
/// The most error that the loss is assumed to make of the model's output.
constexpr double kMostLossError = 0.15;
/// Models fill with 1,000 or more. Each limit has a gap below it, down to a quarter, if they do.
constexpr std::array kFillLimits = {900.0, 9000.0, 1e7};
/// Below this size of an element, a tensor has too few fills to outweigh the rest.
constexpr double kLeastFilledSize = 30;

bool passes(const std::optional<Fit>& fit) { return fit && fit->passes(); }

double size_of_element(const Statistics& s) {
  return s.reference_norm / std::sqrt(static_cast<double>(std::max<std::int64_t>(s.count, 1)));
}

int slices_of(const Fit& fit, const Tensor& candidate) {
  int slices = 1;
  for (const auto& [size, split] : fit.hypothesis.candidate.factors)
    slices *= split.cuts() ? size : 1;
  for (const auto& [at, split] : candidate.shards.front().record->layout)
    slices *= split.cuts() ? at.size : 1;
  return slices;
}

}  // namespace

const RowMap* ActivationJudge::inherited_rows(int call) const {
  for (; call >= 0; call = step_.reference.call(call).parent) {
    if (const auto found = rows_.find(call); found != rows_.end()) return found->second;
  }
  return nullptr;
}

/// A call's first input settles whether it gets samples or chosen rows. Rows in any order would
/// excuse a shuffle, so that is tried only for experts and where no batch dim can be found.
void ActivationJudge::judge_first_input(Outcome& outcome, Search mode) {
  Question& question = outcome.question;
  const TensorId& id = outcome.id();
  const int call = outcome.tensor().call;
  outcome.fit = step_.aligner.search(question, mode);
  if (passes(outcome.fit) || step_.reference.call(call).parent < 0) return;

  if (question.rows == nullptr && outcome.fit && !is_expert(id)) return;
  auto rows =
      RowMap::match(step_.reference.call(call), step_.candidate.call(question.candidate->call));
  if (!rows || rows->unpaired() > 0) return;
  Question routed = question;
  routed.rows = &step_.row_maps.emplace_back(std::move(*rows));
  auto fit = step_.aligner.search(routed, mode);
  if (!fit || (outcome.fit && !fit->passes())) return;
  rows_[call] = routed.rows;
  question = std::move(routed);
  outcome.fit = std::move(fit);
}

void ActivationJudge::begin_backward() {
  in_backward_ = true;
  // A softmax turns the absolute error of logits into a relative one of their gradient.
  int output_slices = 1;
  for (const Outcome& outcome : step_.outcomes | std::views::reverse) {
    if (outcome.id().role != Role::output) {
      if (is_backward(outcome.id().role)) continue;
      break;
    }
    if (outcome.state != Outcome::State::matched || !outcome.fit) continue;
    const Statistics& s = outcome.fit->statistics();
    if (s.count < kLarge) continue;
    step_.tolerances.note_error(
        std::min(s.difference_norm / std::sqrt(static_cast<double>(s.count)), kMostLossError));
    if (step_.reference.call(outcome.tensor().call).parent < 0) {
      output_slices = std::max(output_slices, slices_of(*outcome.fit, *outcome.question.candidate));
    }
  }

  const DType format = step_.tolerances.format();
  const bool float16 = coarsest_format(step_.reference, true) == DType::f16 ||
                       coarsest_format(step_.candidate, true) == DType::f16;
  const GradientFactors factors(step_.reference, step_.candidate, step_.samples, output_slices,
                                float16);
  step_.gradient_factor = factors.usual();
  for (const Tensor* tensor : step_.reference.tensors()) {
    const Tensor* other = is_backward(tensor->id.role)
                              ? counterpart(step_.reference, step_.candidate, *tensor)
                              : nullptr;
    if (other == nullptr || !tensor->missing().empty() || !other->missing().empty() ||
        element_count(tensor->shards.front().record->shape) < 2) {
      continue;
    }
    // The first gradient shows the factor.
    Question question{tensor,
                      other,
                      {.scale = 1 / factors.usual()},
                      [](const Statistics&) { return Tolerance{}; },
                      inherited_rows(tensor->call)};
    auto fit = step_.aligner.search(question, Search::closest);
    if (!fit || fit->statistics().reference_norm == 0) continue;
    // The candidate's norm follows from the difference's, which loses that of a far smaller one.
    const auto ratio = [&] {
      return fit->statistics().candidate_norm / fit->statistics().reference_norm;
    };
    for (int tries = 0; tries < 4 && ratio() < 0x1p-6; ++tries) {
      question.options.scale *= 0x1p10;
      fit = step_.aligner.search(question, Search::closest).value_or(*fit);
    }
    step_.gradient_factor = factors.explain(ratio() / question.options.scale);
    break;
  }
  // Any other factor makes the two runs round the loss's constant differently.
  if (int exponent = 0; std::frexp(step_.gradient_factor, &exponent) != 0.5) {
    step_.tolerances.note_coherent(epsilon(format) / 4);
  }
}

/// The gradient of a ReLU or a maximum jumps where its input ties, and round-off decides a share of
/// those ties that is about as large as the input's error. Each changes its element wholly.
void ActivationJudge::allow_for_kinks(Outcome& outcome, Search mode) {
  const std::string author =
      step_.reference.module_of(author_of(step_.reference, outcome.tensor()));
  if (forward_error_ == 0 || step_.reference.fact("kink:" + author).empty()) return;
  Question question = outcome.question;
  question.limits = step_.tolerances.kinked(question.limits, forward_error_);
  if (passes(outcome.fit)) {
    // The plain limits have found its layout, but these are the ones that it had to meet.
    Fit& fit = outcome.fit.value();
    fit.limits = question.limits(fit.statistics());
    fit.excess = fit.limits.excess(fit.statistics());
    step_.tolerances.note_row_at_kink(fit.statistics().row);
    return;
  }
  auto fit = step_.aligner.search(question, mode);
  if (!passes(fit)) return;
  step_.tolerances.note_jumps(fit->statistics());
  outcome.question = std::move(question);
  outcome.fit = std::move(fit);
}

/// A mask such as -1e9 is nearly all of its tensor's norm, so the rest must also match on its own.
void ActivationJudge::look_past_fills(Outcome& outcome, Search mode) {
  const Statistics all = outcome.fit.value().statistics();
  if (!is_floating(outcome.tensor().dtype()) || all.reference_norm < kFillLimits.front() ||
      size_of_element(all) < kLeastFilledSize) {
    return;
  }
  Question question = outcome.question;
  const auto below = [&](double limit) {
    question.options.fill_limit = limit;
    return step_.aligner.test(question, outcome.fit.value().hypothesis).value();
  };
  // A few rows show most tensors to be large throughout, which spares them a second pass.
  question.options.probe = true;
  if (size_of_element(below(kFillLimits.front()).statistics()) > size_of_element(all) / 3) return;
  question.options.probe = false;
  for (const double limit : kFillLimits) {
    Fit fit = below(limit);
    const Statistics rest = fit.statistics();
    if (rest.reference_norm > all.reference_norm / 10) return;
    if (rest.count == 0 || below(limit / 4).statistics().count != rest.count) continue;
    question.options.fill_limit = limit;
    outcome.fit = fit.passes() ? fit : step_.aligner.search(question, mode).value_or(fit);
    outcome.question = std::move(question);
    return;
  }
}

/// A wrong tensor that is handed on unchanged lies as it did where it was first seen.
void ActivationJudge::keep_failed_layout(Outcome& outcome) {
  if (!outcome.fit || outcome.fit->passes() || outcome.question.rows != nullptr) return;
  std::string values;
  for (const Tensor* tensor : {outcome.question.reference, outcome.question.candidate}) {
    for (const Shard& shard : tensor->shards)
      values += std::to_string(shard.record->checksum) + to_string(shard.record->layout) + " ";
  }
  const auto [known, added] = failed_.try_emplace(values, outcome.fit->hypothesis);
  if (added) return;
  if (auto fit = step_.aligner.test(outcome.question, known->second)) outcome.fit = std::move(fit);
}

/// A wrong gradient cannot show its own layout, but it is cut as its tensor was.
void ActivationJudge::follow_forward_layout(Outcome& outcome) const {
  TensorId id = outcome.id();
  id.role = id.role == Role::input_grad ? Role::input : Role::output;
  const Outcome* forward = step_.find(id);
  if (forward == nullptr || !forward->fit || !outcome.fit || outcome.fit->passes()) return;
  Hypothesis hypothesis = outcome.fit->hypothesis;
  hypothesis.candidate = forward->fit->hypothesis.candidate;
  const auto& factors = hypothesis.candidate.factors;
  if (factors.empty() || !std::ranges::all_of(factors, &Split::cuts, &Guess::Factor::split)) return;
  if (auto fit = step_.aligner.test(outcome.question, hypothesis)) outcome.fit = std::move(fit);
}

/// Isolated thresholds hold as long as errors are kept from travelling. A sum that is still to be
/// reduced, or a tensor that could not be written, passes its error on by one more module.
void ActivationJudge::follow_isolation(const Outcome& outcome) {
  if (!step_.setting.isolation || !outcome.fit || !can_be_substituted(outcome)) return;
  const auto replaced = [](const Shard& shard) { return shard.record->replaced.has_value(); };
  if (std::ranges::any_of(outcome.question.candidate->shards, replaced)) {
    unsubstituted_ = 0;
  } else if (outcome.fit->statistics().error > 0 && ++unsubstituted_ > kMostUnsubstituted) {
    step_.tolerances.leave_isolation();
  }
}

void ActivationJudge::judge(Outcome& outcome, Search mode) {
  const Tensor& tensor = outcome.tensor();
  Question& question = outcome.question;
  const bool backward = is_backward(tensor.id.role);
  if (backward && !in_backward_) begin_backward();
  question.options.scale = backward ? 1 / step_.gradient_factor : 1;
  question.limits = outcome.phase == Phase::setup
                        ? Tolerances::given(tensor.dtype(), question.candidate->dtype())
                        : step_.tolerances.computed(tensor);
  // Below FP16's normal range, the error is absolute.
  for (const auto& [dtype, scale] :
       {std::pair(tensor.dtype(), 1.0), {question.candidate->dtype(), question.options.scale}}) {
    if (dtype != DType::f16) continue;
    question.options.element_floor =
        std::max(question.options.element_floor, scale * smallest_step(dtype) / epsilon(dtype));
  }
  if (outcome.phase == Phase::forward && element_count(tensor.shards.front().record->shape) == 1) {
    question.options.floor = scalar_floor_;
  }

  question.rows = inherited_rows(tensor.call);
  if (step_.reference.call(tensor.call).tensors.front() == &tensor &&
      tensor.id.role == Role::input) {
    judge_first_input(outcome, mode);
  } else {
    outcome.fit = step_.aligner.search(question, mode);
  }
  if (!backward && passes(outcome.fit)) look_past_fills(outcome, mode);
  if (backward && outcome.fit) allow_for_kinks(outcome, mode);
  if (backward) {
    follow_forward_layout(outcome);
  } else {
    keep_failed_layout(outcome);
  }
  follow_isolation(outcome);
  if (!passes(outcome.fit)) return;
  const Statistics& s = outcome.fit->statistics();
  if (s.count < kLarge || !is_floating(tensor.dtype())) return;
  step_.tolerances.note_error(s.error);
  if (!backward) forward_error_ = std::max(forward_error_, s.error);
  scalar_floor_ = s.reference_norm / static_cast<double>(s.count);
}

}  // namespace ttrace
