#include "parameters.h"

#include <algorithm>
#include <cmath>

#include "gradient_factor.h"
#include "scan.h"

namespace ttrace {
namespace {

double rms(const Statistics& statistics) {
  return statistics.reference_norm /
         std::sqrt(static_cast<double>(std::max<std::int64_t>(statistics.count, 1)));
}

double relative(const Statistics& statistics) {
  return statistics.difference_norm == 0 ? 0
                                         : statistics.difference_norm / statistics.reference_norm;
}

}  // namespace

std::optional<Fit> carried_over(const Catalog& before, const Catalog& now, TensorId id,
                                const Guess& guess) {
  const Tensor* used = now.find(id);
  id.step = before.step();
  const Tensor* left = before.find(id, Role::master);
  if (left == nullptr) left = before.find(id);
  if (used == nullptr || left == nullptr || !used->missing().empty() || !left->missing().empty())
    return std::nullopt;
  auto from = assemble(left->shards, guess);
  auto to = assemble(used->shards, guess);
  if (!from || !to || from->shape != to->shape) return std::nullopt;
  const Question question{
      left,
      used,
      {.rows_are_dim0 = true, .round_reference = left->dtype() != used->dtype()},
      [](const Statistics&) { return Tolerance{}; }};
  return judge(question, {}, Alignment::of(std::move(*from), std::move(*to)));
}

double norm_of(const Tensor& tensor, const Guess& guess, const Shape* beyond) {
  const auto assembly = tensor.missing().empty() ? assemble(tensor.shards, guess) : std::nullopt;
  if (!assembly) return 0;
  Alignment alignment = Alignment::of(*assembly, *assembly);
  Box& box = alignment.links.front().boxes.front();
  for (std::size_t dim = 0; beyond != nullptr && dim < box.size(); ++dim) {
    const auto start = beyond->at(dim);
    if (start != assembly->shape[dim]) box[dim] = {{start, start, assembly->shape[dim] - start}};
  }
  return measure(alignment, {.rows_are_dim0 = true}).front().statistics.reference_norm;
}

/// A parameter has one layout for all its tensors. The first of them that is not constant fixes it.
void ParameterJudge::fit(Outcome& outcome) {
  Question& question = outcome.question;
  const std::string name = parameter_name(outcome.id());
  question.options.rows_are_dim0 = true;
  question.may_be_padded = step_.padded.contains(name);
  if (const auto known = step_.layouts.find(name); known != step_.layouts.end()) {
    outcome.fit = step_.aligner.test(question, known->second);
    return;
  }
  outcome.fit = step_.aligner.search(question, Search::thorough);
  if (outcome.id().role == Role::weight && !(outcome.fit && outcome.fit->passes())) {
    Question padded = question;
    padded.may_be_padded = true;
    auto other = step_.aligner.search(padded, Search::thorough);
    // Padding must not stand in for a replica that is wrong, so where the shapes also fit without
    // it, only rows that have nothing in common with the reference's count as padding.
    const bool unrelated_rows = other && outcome.fit && other->passes() &&
                                outcome.fit->statistics().angle > 0.5 &&
                                other->alignment.reference.front().shape.at(0) !=
                                    other->alignment.candidate.front().shape.at(0);
    if (other && (!outcome.fit || unrelated_rows)) {
      const Shape& ours = other->alignment.reference.front().shape;
      const Shape& theirs = other->alignment.candidate.front().shape;
      for (std::size_t dim = 0; dim < ours.size(); ++dim) {
        if (ours[dim] != theirs[dim]) step_.aligner.allow_padding(ours[dim], theirs[dim]);
      }
      step_.padded.insert(name);
      question = std::move(padded);
      outcome.fit = std::move(other);
    }
  }
  if (!outcome.fit || is_constant(outcome.tensor())) return;
  Hypothesis& layout = step_.layouts[name] = outcome.fit->hypothesis;
  layout.reference.positions = free_positions(question.reference->shards);
  layout.candidate.positions = free_positions(question.candidate->shards, layout.candidate.trust);
}

/// How far a weight may have drifted, or nothing if this is its starting value.
std::optional<double> ParameterJudge::drift_allowed(const Outcome& outcome) const {
  TensorId id = outcome.id();
  if (id.step == 0) return std::nullopt;
  const auto known = step_.layouts.find(parameter_name(id));
  const Guess guess = known == step_.layouts.end() ? Guess{} : known->second.reference;
  if (previous_ == nullptr) {
    // Each step that was not traced may have gone the other way, by about as much as this one.
    const Tensor* update = step_.reference.find(id, Role::update);
    if (update == nullptr) return std::nullopt;
    double squares = 0;
    for (const Shard& shard : update->shards) {
      if (!shard.record->missing.empty()) continue;
      const Assembly alone{
          shard.record->shape,
          {{whole_slot(shard.record->shape).region, shard.record->range, {{.terms = {{shard}}}}}}};
      squares += std::pow(measure(Alignment::of(alone, alone), {.rows_are_dim0 = true})
                              .front()
                              .statistics.reference_norm,
                          2);
    }
    return 2 * id.step * std::sqrt(squares);
  }
  const auto moved = carried_over(previous_->reference, step_.reference, id, guess);
  --id.step;
  const Statistics* before = previous_->statistics(id, Role::master);
  if (before == nullptr) before = previous_->statistics(id, Role::weight);
  return (before != nullptr ? before->difference_norm : 0) +
         (moved && !moved->passes() ? share_of_movement(id) * moved->statistics().difference_norm
                                    : 0);
}

/// What a script does to a weight between steps, such as averaging or clamping, differs between
/// the runs about as much as their updates do. An update that was not traced may be any way off.
double ParameterJudge::share_of_movement(const TensorId& id) const {
  constexpr double kOpposite = 2;
  if (previous_->statistics(id, Role::gradient) != nullptr &&
      previous_->statistics(id, Role::master) == nullptr)
    return kOpposite;
  if (share_of_updates_) return *share_of_updates_;
  std::optional<double> worst;
  for (const Outcome& outcome : previous_->outcomes) {
    if (outcome.id().role != Role::master || !outcome.fit ||
        outcome.tensor().shards.front().record->shape.size() < 2)
      continue;
    const Statistics* update = previous_->statistics(outcome.id(), Role::update);
    if (update == nullptr || update->reference_norm == 0) continue;
    worst = std::max(worst.value_or(0),
                     outcome.fit->statistics().difference_norm / update->reference_norm);
  }
  return share_of_updates_.emplace(
      worst ? std::min((3 * *worst) + (10 * step_.tolerances.expected_error()), kOpposite)
            : kOpposite);
}

void ParameterJudge::judge_weight(Outcome& outcome) {
  const DType ours = outcome.tensor().dtype();
  const DType theirs = outcome.question.candidate->dtype();
  const auto drift = drift_allowed(outcome);
  outcome.question.limits =
      drift ? Tolerances::bounded(*drift, ours, theirs) : Tolerances::given(ours, theirs);
  fit(outcome);
  if (outcome.fit && outcome.fit->passes() && drift &&
      outcome.tensor().shards.front().record->shape.size() > 1) {
    step_.tolerances.note_drift(outcome.fit->statistics().error);
  }
}

/// A bias's gradient sums the terms that its weight's does, without the input as a factor. They
/// can cancel entirely, as a key bias's do, and leave round-off alone.
void ParameterJudge::judge_gradient(Outcome& outcome) {
  Question& question = outcome.question;
  const TensorId& id = outcome.id();
  question.options.scale = loss_scale(step_.reference) / loss_scale(step_.candidate);
  question.limits = step_.tolerances.computed(outcome.tensor());
  const bool is_bias =
      id.path.ends_with("bias") && outcome.tensor().shards.front().record->shape.size() == 1;
  if (is_bias) question.options.element_floor = element_sizes_[id.module] / 2;
  fit(outcome);
  if (!outcome.fit) return;
  const Statistics& s = outcome.fit->statistics();
  gradients_ +=
      {.dd = std::pow(s.angle * s.reference_norm, 2), .rr = std::pow(s.reference_norm, 2)};
  gradient_elements_ += s.count;
  if (!id.path.ends_with("weight")) return;
  double input_size = 1;
  const CallNode* call = step_.reference.find_call(id.module, 0);
  if (call != nullptr && !call->tensors.empty() &&
      outcome.tensor().shards.front().record->shape.size() > 1) {
    const Outcome* input = step_.find(call->tensors.front()->id);
    if (input != nullptr && input->fit && rms(input->fit->statistics()) > 0)
      input_size = rms(input->fit->statistics());
  }
  element_sizes_[id.module] = rms(outcome.fit->statistics()) / input_size;
}

/// Clipping gives all gradients the norm's error as a factor, so only their direction is evidence.
void ParameterJudge::judge_norm(Outcome& outcome) {
  const double error = std::sqrt(gradients_.dd / gradients_.rr);
  outcome.question.limits = std::isfinite(error)
                                ? step_.tolerances.norm(outcome.tensor(), error, gradient_elements_)
                                : step_.tolerances.computed(outcome.tensor());
  outcome.fit = step_.aligner.test(outcome.question, {});
  // Clipping multiplies every gradient by the norm's error.
  if (outcome.fit && outcome.fit->passes())
    step_.tolerances.note_coherent(outcome.fit->statistics().error / 2);
}

/// By how much the floor under a parameter's gradient exceeded the gradient.
double ParameterJudge::cancellation(const TensorId& id) const {
  const Statistics* gradient = step_.statistics(id, Role::gradient);
  return gradient == nullptr || gradient->error == 0
             ? 1
             : std::max(relative(*gradient) / gradient->error, 1.0);
}

void ParameterJudge::judge_state(Outcome& outcome) {
  const double lost = cancellation(outcome.id());
  // State is at most quadratic in the gradient, and inherits whatever that has shown.
  Noise seen;
  if (const Statistics* s = step_.statistics(outcome.id(), Role::gradient))
    seen = {s->error, std::abs(s->gain), s->row};
  outcome.question.limits =
      step_.tolerances.computed(outcome.tensor(), 2 * lost * lost, seen.times(2));
  fit(outcome);
}

const Tensor* ParameterJudge::with_guides(const Tensor& update,
                                          const std::array<const Tensor*, 2>& guides) {
  Tensor& copy = step_.guided.emplace_back(update);
  for (std::size_t which = 0; which < guides.size(); ++which) {
    const Tensor* guide = guides.at(which);
    if (guide == nullptr || !guide->missing().empty()) continue;
    std::multimap<int, const Shard*> by_rank;
    for (const Shard& other : guide->shards) by_rank.emplace(other.rank, &other);
    std::map<std::pair<std::uint64_t, Slice>, const Shard*> by_update;
    for (Shard& shard : copy.shards) {
      const auto [begin, end] = by_rank.equal_range(shard.rank);
      const auto found = std::find_if(begin, end, [&](const auto& entry) {
        const Entry& other = *entry.second->record;
        return other.shape == shard.record->shape && other.range == shard.record->range;
      });
      if (found == end) continue;
      shard.guides.at(which) = found->second;
      by_update.try_emplace({shard.record->checksum, shard.record->range}, found->second);
    }
    // A replica may get its update from the one rank that keeps the state.
    for (Shard& shard : copy.shards) {
      if (shard.guides.at(which) == nullptr)
        shard.guides.at(which) = by_update[{shard.record->checksum, shard.record->range}];
    }
  }
  return &copy;
}

/// Adam's update is about the sign of the gradient, so round-off flips it wherever the gradient is
/// small. It is judged where the two runs' moments, or else their gradients, agree.
void ParameterJudge::judge_update(Outcome& outcome) {
  Question& question = outcome.question;
  const TensorId id = outcome.id();
  question.limits = [](const Statistics&) { return Tolerance{1e300, 1e300, 1e300}; };
  fit(outcome);
  if (!outcome.fit) return;
  const Statistics whole = outcome.fit->statistics();
  for (const Copy& copy : outcome.fit->copies) {
    double& difference = update_differences_[parameter_name(id)];
    difference = std::max(difference, copy.statistics.difference_norm);
  }
  if (whole.reference_norm == 0 && outcome.fit->passes() &&
      update_differences_[parameter_name(id)] == 0) {
    outcome.state = Outcome::State::excused;
    outcome.reason = "it is zero in both runs, as at a learning rate of 0, and so shows nothing";
    return;
  }

  TensorId moment = id;
  moment.role = Role::state;
  moment.path += ".exp_avg";
  TensorId gradient = weight_of(id);
  gradient.role = Role::gradient;
  const Question unguided = question;
  const Hypothesis layout = outcome.fit->hypothesis;
  for (const TensorId* guide : {&moment, &gradient}) {
    if (guide == &moment &&
        (step_.reference.find(moment) == nullptr || step_.candidate.find(moment) == nullptr)) {
      continue;
    }
    question = unguided;
    guide_update(question, *guide, whole);
    outcome.fit = step_.aligner.test(question, layout);
    if (!outcome.fit) return;
    // A guide that was left out of the comparison may be wrong, and hide the update with it.
    const Outcome* guiding = step_.find(*guide);
    const auto count = outcome.fit->statistics().count;
    if ((guiding == nullptr || !guiding->fit) && 2 * count < whole.count) continue;
    if (count == 0 && whole.count > 0) {
      outcome.state = Outcome::State::excused;
      outcome.reason = "it follows a gradient that is all round-off, and so shows nothing";
    }
    return;
  }
  outcome.state = Outcome::State::unsure;
  outcome.reason = "it follows a gradient that differs, and that was not compared";
}

void ParameterJudge::guide_update(Question& question, const TensorId& guide,
                                  const Statistics& whole) {
  const TensorId id = question.reference->id;
  TensorId squares = id;
  squares.role = Role::state;
  squares.path += ".exp_avg_sq";
  const Outcome* second = step_.find(squares);
  const bool both = guide.role == Role::state || (second != nullptr && second->fit);
  const auto guides_in = [&](const Catalog& run) {
    return std::array{run.find(guide), both ? run.find(squares) : nullptr};
  };
  question.reference = with_guides(*question.reference, guides_in(step_.reference));
  question.candidate = with_guides(*question.candidate, guides_in(step_.candidate));
  question.options.agreement = step_.tolerances.agreement();
  if (guide.role == Role::gradient)
    question.options.guide_scale = loss_scale(step_.reference) / loss_scale(step_.candidate);

  // An update is a difference of two stored weights, and has their rounding.
  DType stored = DType::f64;
  for (const Catalog* run : {&step_.reference, &step_.candidate}) {
    if (const Tensor* master = run->find(id, Role::master))
      stored = coarser(stored, master->dtype());
  }
  const Statistics* weight = step_.statistics(id, Role::weight);
  const double rounding = weight == nullptr || whole.reference_norm == 0
                              ? 0
                              : epsilon(stored) * weight->reference_norm / whole.reference_norm;
  const Outcome* guiding = step_.find(guide);
  const double inherited = guiding != nullptr && guiding->fit ? relative(guiding->fit->statistics())
                                                              : step_.tolerances.expected_error();
  question.limits = step_.tolerances.update(*question.reference, (rounding / 2) + inherited);
}

void ParameterJudge::judge_master(Outcome& outcome) {
  TensorId id = outcome.id();
  DType format = outcome.tensor().dtype();
  const Statistics* before = nullptr;
  if (previous_ != nullptr) {
    --id.step;
    before = previous_->statistics(id, Role::master);
    ++id.step;
  }
  const Statistics* used = step_.statistics(id, Role::weight);
  double allowed =
      update_differences_[parameter_name(id)] + (used != nullptr ? used->difference_norm : 0);
  if (before != nullptr) {
    allowed += before->difference_norm;
  } else if (const Tensor* weight = step_.reference.find(id, Role::weight)) {
    format =
        coarser(format, weight->dtype());  // The master may have had digits that the weight lacked.
  }
  outcome.question.limits =
      Tolerances::bounded(allowed, format, outcome.question.candidate->dtype());
  fit(outcome);
}

void ParameterJudge::judge(Outcome& outcome) {
  Question& question = outcome.question;
  switch (outcome.id().role) {
    case Role::weight: return judge_weight(outcome);
    case Role::gradient: return judge_gradient(outcome);
    case Role::state: return judge_state(outcome);
    case Role::update: return judge_update(outcome);
    case Role::master: return judge_master(outcome);
    case Role::buffer:
      question.limits = outcome.id().step == 0 ? Tolerances::given(outcome.tensor().dtype(),
                                                                   question.candidate->dtype())
                                               : step_.tolerances.computed(outcome.tensor());
      outcome.fit = step_.aligner.search(question, Search::thorough);
      return;
    default: return judge_norm(outcome);
  }
}

}  // namespace ttrace
