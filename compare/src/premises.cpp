#include "premises.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "chance.h"
#include "explain.h"
#include "scan.h"

namespace ttrace {
namespace {

bool ranks_hold_different_weights(const Catalog& catalog) {
  return catalog.stages() > 1 || std::ranges::any_of(catalog.tensors(), [&](const Tensor* tensor) {
           return tensor->id.role == Role::weight && tensor->shards.size() < catalog.files().size();
         });
}

std::optional<BrokenPremise> check_weights(const Step& step) {
  int random = 0;
  int unrelated = 0;
  const Outcome* example = nullptr;
  for (const Outcome& outcome : step.outcomes) {
    if (outcome.id().role != Role::weight || !outcome.fit) continue;
    const Statistics& s = outcome.fit->statistics();
    const bool failed = outcome.state == Outcome::State::failed;
    if (failed && replicas_differ(outcome.question, step.aligned(outcome))) return std::nullopt;
    // Vectors often start constant, or nearly so, whatever the seed.
    if (outcome.tensor().shards.front().record->shape.size() < 2 || is_constant(outcome.tensor()))
      continue;
    ++random;
    const bool same_elements =
        std::abs(s.candidate_norm - s.reference_norm) < 1e-6 * s.reference_norm;
    if (!failed || s.angle < 0.5 || same_elements) continue;
    ++unrelated;
    if (example == nullptr) example = &outcome;
  }
  // With one seed, the first stage or expert draws what the reference does, and the others do not.
  const bool split =
      ranks_hold_different_weights(step.candidate) || ranks_hold_different_weights(step.reference);
  if (example == nullptr || unrelated < (split ? 0.2 : 0.6) * random) return std::nullopt;
  return BrokenPremise{
      {"the two runs start from unrelated weights",
       {fmt::format(
            "{} of {} weight matrices have nothing in common with the reference's, {} first",
            unrelated, random, parameter_name(example->id())),
        "one seed gives different weights under different shardings"},
       "load one checkpoint in both, or record the candidate with --weights-from REFERENCE"},
      Remedy::load_weights};
}

std::optional<BrokenPremise> check_data(const Step& step) {
  if (!step.samples.pairs.empty()) return std::nullopt;
  const auto describe = [](const Catalog& catalog) {
    const Tensor* input = first_input(catalog);
    return input == nullptr ? std::string("no tensor")
                            : fmt::format("'{}' of {}", input->id.path,
                                          to_string(input->shards.front().record->shape));
  };
  return BrokenPremise{
      {fmt::format("the two runs got unrelated data in step {}", step.reference.step()),
       {fmt::format("none of the reference's {} samples is among the candidate's {}",
                    step.samples.lost.size(), step.samples.extra.size()),
        fmt::format("samples are known by the model's first input: {} there, {} here",
                    describe(step.reference), describe(step.candidate))},
       "give both runs the same global batch: one seed for the data, whatever the rank"}};
}

std::optional<BrokenPremise> check_overflow(const Step& step) {
  for (const Outcome& outcome : step.outcomes) {
    if (outcome.phase != Phase::forward && outcome.id().role != Role::gradient) continue;
    if (outcome.phase == Phase::forward) {
      if (outcome.state == Outcome::State::failed) return std::nullopt;
      continue;
    }
    if (is_finite(outcome.tensor())) continue;
    return BrokenPremise{
        {fmt::format("the reference's gradients are not finite in step {}", step.reference.step()),
         {fmt::format("{} holds NaN or infinity", to_string(outcome.id()))},
         "with FP16, lower the initial loss scale, or trace later steps with --steps"}};
  }
  return std::nullopt;
}

/// NaN matches NaN, so such a run would match whatever led up to it.
std::optional<BrokenPremise> check_results(const Step& step) {
  const Outcome* largest = nullptr;
  for (const Outcome& outcome : step.outcomes) {
    if (outcome.state == Outcome::State::failed) return std::nullopt;
    if (outcome.id().role == Role::output && outcome.fit && is_floating(outcome.tensor().dtype()) &&
        step.reference.call(outcome.tensor().call).parent < 0 &&
        outcome.fit->statistics().count >
            (largest != nullptr ? largest->fit->statistics().count : 0)) {
      largest = &outcome;
    }
  }
  if (largest == nullptr || largest->fit->statistics().reference_norm > 0 ||
      !is_all_nan(largest->tensor())) {
    return std::nullopt;
  }
  return BrokenPremise{
      {fmt::format("the reference's result is not finite in step {}", step.reference.step()),
       {fmt::format("{} holds nothing but NaN", to_string(largest->id()))},
       "make the reference's step compute finite numbers, and record it again"}};
}

}  // namespace

std::optional<BrokenPremise> check_premises(const Step& step, bool first) {
  if (auto broken = check_data(step)) return broken;
  if (auto broken = first ? check_weights(step) : std::nullopt) return broken;
  if (auto problem = check_random_draws(step))
    return BrokenPremise{*problem, Remedy::turn_off_dropout};
  if (auto broken = check_overflow(step)) return broken;
  return check_results(step);
}

std::optional<Finding> check_samples(const Step& step) {
  const SampleMap& samples = step.samples;
  if (samples.complete()) return std::nullopt;
  const Tensor* input = first_input(step.reference);
  Finding finding{.step = step.reference.step(),
                  .tensor = input != nullptr ? to_string(input->id) : ""};
  std::set<int> lanes;
  for (const Sample& sample : samples.extra) {
    std::ranges::copy(samples.candidate.cells[sample.cell].lanes,
                      std::inserter(lanes, lanes.end()));
  }
  std::set<int> ranks;
  if (const Tensor* theirs = first_input(step.candidate)) {
    for (const Shard& shard : theirs->shards) {
      if (lanes.empty() || lanes.contains(shard.lane)) ranks.insert(shard.rank);
    }
  }
  finding.ranks.assign(ranks.begin(), ranks.end());
  const auto total = samples.reference.samples.size();
  finding.error = static_cast<double>(std::max(samples.lost.size(), samples.extra.size())) /
                  static_cast<double>(total);
  if (!samples.lost.empty()) {
    finding.evidence.push_back(
        fmt::format("{} of the reference's {} samples never reached the candidate",
                    samples.lost.size(), total));
  }
  if (samples.repeated > 0) {
    finding.evidence.push_back(
        fmt::format("{} of the candidate's samples repeat others", samples.repeated));
  }
  if (const auto foreign = std::ssize(samples.extra) - samples.repeated; foreign > 0) {
    finding.evidence.push_back(
        fmt::format("{} of the candidate's samples are not in the reference", foreign));
  }
  finding.explanation =
      std::ssize(samples.extra) == samples.repeated
          ? "samples are dropped or dealt out twice, as when data-parallel ranks read the same data"
          : "the two runs' global batches overlap but are not the same";
  return finding;
}

}  // namespace ttrace
