#include "step.h"

#include <fmt/format.h>

#include <algorithm>

#include "activations.h"
#include "chance.h"
#include "counterparts.h"
#include "explain.h"
#include "parameters.h"

namespace ttrace {
namespace {

using State = Outcome::State;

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

/// Why the two cannot be measured at all, or nothing.
std::string obstacle(const Step& step, const Question& question) {
  if (question.candidate == nullptr) return "the candidate has no such tensor";
  for (const Tensor* tensor : {question.reference, question.candidate}) {
    if (const auto why = tensor->missing(); !why.empty()) return "it was not captured: " + why;
  }
  if (is_floating(question.reference->dtype()) != is_floating(question.candidate->dtype())) {
    return fmt::format("it is {} in the reference and {} in the candidate",
                       to_string(question.reference->dtype()),
                       to_string(question.candidate->dtype()));
  }
  if (is_activation(question.reference->id.role) && !step.samples.complete())
    return "the two runs' samples differ";
  return {};
}

bool measures_nothing(const Outcome& outcome) {
  const auto has_values = [](const Shard& shard) { return shard.record->bytes() > 0; };
  return outcome.fit && outcome.fit->statistics().count == 0 &&
         std::ranges::any_of(outcome.tensor().shards, has_values);
}

void conclude(Outcome& outcome, bool planning) {
  if (outcome.state == State::excused) {
    if (!planning) outcome.fit.reset();
  } else if (outcome.state == State::unsure || measures_nothing(outcome)) {
    if (outcome.reason.empty()) outcome.reason = "none of its elements lines up";
    outcome.fit.reset();
  } else if (!outcome.fit) {
    outcome.reason =
        fmt::format("no layout makes the candidate's shards of {} into the reference's {}",
                    to_string(outcome.question.candidate->shards.front().record->shape),
                    to_string(outcome.tensor().shards.front().record->shape));
  } else if (outcome.fit->passes()) {
    outcome.state = State::matched;
    Question among = outcome.question;
    among.replica_limit = 1;
    if (const auto fit = among_replicas(among, *outcome.fit))
      outcome.replica_gap = fit->statistics().error;
    outcome.fit->copies = {{outcome.fit->statistics()}};
  } else {
    outcome.state = State::failed;
  }
  if (outcome.fit) outcome.fit->alignment = {};
}

/// Parameters' gradients carry no free factor, so if all of them match, a factor on some of the
/// activations' is harmless. A differentiable all-gather, or a penalty on a gradient, leaves one.
void allow_second_factor(Step& step) {
  const double replicas =
      static_cast<double>(step.samples.candidate.replicas) / step.samples.reference.replicas;
  bool has_gradients = false;
  for (const Outcome& outcome : step.outcomes) {
    if (outcome.state == State::failed && outcome.phase != Phase::backward) return;
    has_gradients =
        has_gradients || (outcome.phase == Phase::gradients && outcome.state == State::matched);
  }
  if (!has_gradients || replicas == 1) return;
  for (Outcome& outcome : step.outcomes) {
    for (const double factor : {1.0, replicas, 1 / replicas}) {
      if (outcome.state != State::failed) break;
      Question question = outcome.question;
      question.options.scale *= factor;
      auto fit = step.aligner.search(question, Search::thorough);
      if (!fit || !fit->passes()) continue;
      outcome.question = std::move(question);
      outcome.fit = std::move(fit);
      conclude(outcome, step.setting.planning);
    }
    if (outcome.state == State::failed) return;
  }
}

/// Replicas do the same arithmetic on the same values, so they agree far better with each other
/// than with the reference. If their gradients do not, their weights part for good.
void hold_replicas_together(Step& step) {
  const double limit = std::max(epsilon(step.tolerances.format()) / 4, epsilon(DType::f16) / 4);
  const auto parts = [&](const Outcome& o) {
    return o.phase == Phase::gradients && o.replica_gap > limit;
  };
  if (std::ranges::count(step.outcomes, State::failed, &Outcome::state) > 0 ||
      std::ranges::none_of(step.outcomes, parts))
    return;
  for (Outcome& outcome : step.outcomes) {
    const double own = outcome.phase == Phase::gradients ? limit : limit / 2;
    if (outcome.replica_gap <= own || outcome.phase == Phase::setup ||
        outcome.phase == Phase::optimizer)
      continue;
    outcome.question.replica_limit = own;
    outcome.fit = step.aligner.test(outcome.question, outcome.fit.value().hypothesis);
    outcome.fit.value().alignment = {};
    outcome.state = State::failed;
  }
}

}  // namespace

bool can_be_substituted(const Outcome& outcome) {
  const Tensor* theirs = outcome.question.candidate;
  return (outcome.phase == Phase::forward || outcome.phase == Phase::backward) &&
         theirs != nullptr && is_floating(theirs->dtype()) && size_of(theirs->dtype()) > 1 &&
         !is_expert(outcome.id()) && !is_mark(outcome.id().module);
}

bool was_substituted(const Outcome& outcome) {
  // Values that match the reference can be far from their substitute only if that is wrong.
  const double farthest =
      outcome.state == State::matched ? 0.25 + outcome.fit.value().limits.row : INFINITY;
  return outcome.question.candidate != nullptr &&
         std::ranges::all_of(outcome.question.candidate->shards, [&](const Shard& shard) {
           return shard.record->replaced ? *shard.record->replaced <= farthest
                                         : shard.record->stored().size() == 0;
         });
}

void judge_step(Step& step, const Step* previous, bool diverged) {
  if (previous != nullptr) {
    step.layouts = previous->layouts;
    step.padded = previous->padded;
    step.aligner.learn_from(previous->aligner);
    step.tolerances.learn_from(previous->tolerances);
  }
  ActivationJudge activations(step);
  ParameterJudge parameters(step, previous);
  for (const Tensor* tensor : step.reference.tensors()) {
    Outcome& outcome = step.outcomes.emplace_back(
        Outcome{.question = {tensor, counterpart(step.reference, step.candidate, *tensor)},
                .phase = phase_of(*tensor)});
    step.by_tensor[tensor] = &outcome;
    if (step.rules.ignores(tensor->id)) {
      outcome.state = State::excused;
      outcome.reason = "the rules file leaves it out";
      continue;
    }
    outcome.reason = obstacle(step, outcome.question);
    if (!outcome.reason.empty()) continue;
    auto mode = diverged && !step.setting.isolation ? Search::quick : Search::thorough;
    if (mode == Search::quick && step.setting.planning) mode = Search::layout;
    if (is_mark(tensor->id.module) && tensor->id.role == Role::output) {
      judge_mark(step, outcome);
    } else if (is_activation(tensor->id.role)) {
      activations.judge(outcome, mode);
    } else {
      parameters.judge(outcome);
    }
    conclude(outcome, step.setting.planning);
    // What follows a waived finding is still judged.
    diverged = diverged || (outcome.state == State::failed && !step.rules.has_waivers());
  }
  // The norm comes before the gradients that it clips, and they bound it more tightly.
  for (Outcome& outcome : step.outcomes) {
    if (outcome.id().role != Role::grad_norm || outcome.state != State::matched) continue;
    parameters.judge(outcome);
    conclude(outcome, step.setting.planning);
  }
  allow_second_factor(step);
  hold_replicas_together(step);
}

}  // namespace ttrace
