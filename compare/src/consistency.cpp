#include "consistency.h"

#include <fmt/format.h>

#include <algorithm>

#include "explain.h"
#include "operations.h"
#include "parameters.h"
#include "scan.h"
#include "ttrace/trace.h"
#include "wording.h"

namespace ttrace {
namespace {

std::optional<Assembly> alone(const Shard& shard) {
  return shard.record->missing.empty() ? assemble({&shard, 1}, {.trust = Trust::nothing})
                                       : std::nullopt;
}

/// Whether two shards of an activation are of the same samples. All of a weight's are.
bool same_mesh(const Step& step, const Shard& a, const Shard& b) {
  const auto& cells = step.samples.candidate.cell_of;
  return !is_activation(a.record->id.role) || !cells.contains({a.lane, a.microbatch}) ||
         !cells.contains({b.lane, b.microbatch}) ||
         cells.at({a.lane, a.microbatch}) == cells.at({b.lane, b.microbatch});
}

bool is_scale_buffer(const TensorId& id) {
  return id.role == Role::buffer &&
         (id.path.find("scale") != std::string::npos || id.path.find("amax") != std::string::npos);
}

/// One scale can lack its last digits by chance, but not all of one name.
std::vector<Finding> rounded_scales(const Step& step) {
  constexpr std::size_t kFewest = 4;
  std::map<std::string, std::vector<const Outcome*>> by_name;
  for (const Outcome& outcome : step.outcomes) {
    if (outcome.fit && is_scale_buffer(outcome.id()) && size_of(outcome.tensor().dtype()) >= 4 &&
        !hidden_format(outcome.tensor()))
      by_name[outcome.id().path].push_back(&outcome);
  }
  for (const auto& [name, scales] : by_name) {
    const auto rounded = [](const Outcome* o) {
      // A scale that was never updated has few digits too, but is far off.
      return o->fit->statistics().error < 0.25 && hidden_format(*o->question.candidate);
    };
    if (scales.size() < kFewest || !std::ranges::all_of(scales, rounded)) continue;
    Finding finding =
        measured_finding(scales.front()->id(), Phase::setup, scales.front()->fit.value());
    finding.statistic.clear();
    finding.cause = Cause::low_precision;
    finding.tensors = static_cast<int>(scales.size());
    finding.evidence = {
        fmt::format("unlike the reference's, all {} scales of this name have only the digits of a "
                    "16-bit format",
                    scales.size())};
    finding.explanation =
        "the scale is computed or cached in a lower precision than it is stored in";
    return {finding};
  }
  return {};
}

}  // namespace

std::optional<Finding> check_recomputation(const Step& step) {
  for (const Tensor* tensor : step.candidate.tensors()) {
    if (tensor->recomputed.empty() || step.rules.ignores(tensor->id)) continue;
    const Tensor* known = step.reference.find(tensor->id);
    std::map<std::pair<int, int>, const Shard*> originals;
    for (const Shard& shard : tensor->shards)
      originals.try_emplace({shard.rank, shard.microbatch}, &shard);
    for (const Shard& again : tensor->recomputed) {
      const Shard* first = originals[{again.rank, again.microbatch}];
      if (first == nullptr || first->record->checksum == again.record->checksum) continue;
      auto ours = alone(*first);
      auto theirs = alone(again);
      if (!ours || !theirs) continue;
      Finding finding{.phase = Phase::backward, .step = tensor->id.step, .ranks = {again.rank}};
      if (ours->shape == theirs->shape) {
        const Tensor unplaced{.id = tensor->id, .shards = tensor->shards};
        const Fit fit = judge(
            {tensor, tensor, {}, step.tolerances.computed(known != nullptr ? *known : unplaced)},
            {}, Alignment::of(std::move(*ours), std::move(*theirs)));
        if (fit.passes()) continue;
        finding = measured_finding(tensor->id, Phase::backward, fit);
      }
      finding.tensor = to_string(again.record->id);
      finding.cause = Cause::recompute_differs;
      finding.evidence = {
          fmt::format("recomputed for microbatch {}, {} is not what the forward pass made",
                      again.microbatch, in_words(tensor->id))};
      finding.explanation =
          "the recomputation sees other inputs, weights or random numbers than the forward pass";
      finding.subject = finding.module =
          step.candidate.module_of(author_of(step.candidate, *tensor));
      finding.operation = dropout_of(step.candidate, again);
      return finding;
    }
  }
  return std::nullopt;
}

std::vector<Finding> check_scales(const Step& step) {
  std::vector<Finding> findings;
  for (const Outcome& outcome : step.outcomes) {
    const TensorId& id = outcome.id();
    if (!outcome.fit) continue;
    const auto& shards = outcome.question.candidate->shards;
    const bool is_scale = is_scale_buffer(id);
    const auto has_scale = [](const Shard& shard) { return shard.record->scale.has_value(); };
    if (!is_scale && std::ranges::none_of(shards, has_scale)) continue;
    std::set<int> ranks;
    for (const Shard& shard : shards) {
      const Shard& first = *std::ranges::find_if(shards, [&](const Shard& other) {
        return is_scale || (other.microbatch == shard.microbatch && same_mesh(step, other, shard));
      });
      const bool differs =
          is_scale ? first.record->checksum != shard.record->checksum
                   : !shard.record->layout.empty() && first.record->scale != shard.record->scale;
      if (differs) ranks.insert({first.rank, shard.rank});
    }
    // Scales for each row or block are sliced like their tensor.
    const auto cuts = [](const auto& part) { return part.split.cuts(); };
    const bool sliced = std::ranges::any_of(outcome.fit->hypothesis.candidate.factors, cuts) ||
                        std::ranges::any_of(shards.front().record->layout, cuts);
    if (ranks.empty() || (is_scale && sliced)) continue;
    Finding& finding = findings.emplace_back(measured_finding(id, outcome.phase, *outcome.fit));
    finding.statistic.clear();
    finding.ranks.assign(ranks.begin(), ranks.end());
    finding.cause = Cause::replicas_disagree;
    finding.evidence = {fmt::format("{} should share {} exactly, but differ",
                                    describe_ranks(finding.ranks),
                                    is_scale ? "this scale" : "the FP8 scale of " + in_words(id))};
    finding.explanation =
        "the maximum that sets the scale is not reduced over all ranks that share it";
  }
  return findings.empty() ? rounded_scales(step) : findings;
}

std::vector<Finding> check_reduction_format(const Step& step) {
  std::vector<Finding> findings;
  if (step.samples.candidate.cells.size() < 2 || !step.candidate.fact("coarse_reduction").empty() ||
      coarsest_format(step.reference, false) != coarsest_format(step.candidate, false)) {
    return findings;
  }
  std::size_t telling = 0;
  for (const Outcome& outcome : step.outcomes) {
    if (outcome.id().role != Role::gradient || !outcome.fit ||
        outcome.fit->statistics().effective_rows < 32 || is_expert(outcome.id()))
      continue;
    if (hidden_format(outcome.tensor())) continue;
    ++telling;
    const auto format = hidden_format(*outcome.question.candidate);
    // A sum of a few BF16 numbers often has no more digits than FP16 holds.
    if (!format || epsilon(*format) < epsilon(step.tolerances.format())) continue;
    Finding& finding =
        findings.emplace_back(measured_finding(outcome.id(), Phase::gradients, *outcome.fit));
    finding.statistic.clear();
    finding.cause = Cause::low_precision;
    finding.evidence = {fmt::format(
        "the gradient is stored as {}, but unlike the reference's it has only the digits of {}",
        to_string(outcome.question.candidate->dtype()), to_string(*format))};
    finding.explanation = "gradients are summed in a lower precision than they are stored in";
  }
  // One gradient may have had a single term, as when only one microbatch used its module.
  if (2 * findings.size() <= telling) return {};
  if (telling > 1 && findings.size() == telling) {
    findings.resize(1);
    findings.front().evidence.front().replace(0, 3, "every");
    findings.front().subject = findings.front().module = "";
    findings.front().tensors = static_cast<int>(telling);
  }
  return findings;
}

std::vector<Finding> check_carry_over(const Step& previous, const Step& step) {
  std::vector<Finding> findings;
  for (const Outcome& outcome : step.outcomes) {
    const TensorId& id = outcome.id();
    if (id.role != Role::weight || !outcome.fit) continue;
    const Hypothesis& layout = outcome.fit->hypothesis;
    // A script may change its weights between steps. Then the reference does so too.
    const auto ours = carried_over(previous.reference, step.reference, id, layout.reference);
    if (!ours || !ours->passes()) continue;
    const auto theirs = carried_over(previous.candidate, step.candidate, id, layout.candidate);
    if (!theirs || theirs->passes() || theirs->alignment.reference.front().copies() > 1) continue;

    Finding& finding = findings.emplace_back(measured_finding(id, Phase::optimizer, *theirs));
    finding.step = previous.reference.step();
    finding.cause = Cause::stale;
    finding.evidence = {fmt::format("in step {}, {} used other values than the optimizer had left",
                                    id.step, describe_ranks(finding.ranks))};
    finding.explanation =
        "the update did not reach the model: a copy or all-gather is missing or late";
  }
  return findings;
}

std::vector<Finding> check_padding(const Step& step) {
  std::vector<Finding> findings;
  for (const Outcome& outcome : step.outcomes) {
    const TensorId& id = outcome.id();
    if (id.role != Role::gradient || !outcome.fit || !step.padded.contains(parameter_name(id)))
      continue;
    const Hypothesis& layout = outcome.fit->hypothesis;
    const auto ours = assemble(outcome.tensor().shards, layout.reference);
    const auto theirs = assemble(outcome.question.candidate->shards, layout.candidate);
    if (!ours || !theirs) continue;
    const double padding =
        element_count(theirs->shape) > element_count(ours->shape)
            ? outcome.question.options.scale *
                  norm_of(*outcome.question.candidate, layout.candidate, &ours->shape)
            : norm_of(outcome.tensor(), layout.reference, &theirs->shape);
    const double share = padding == 0 ? 0 : padding / outcome.fit->statistics().reference_norm;
    // A large negative mask leaves a trace, where minus infinity leaves none.
    const double allowed = epsilon(DType::f32);
    if (share <= allowed) continue;

    const std::string flag = step.candidate.fact("padding_flag");
    Finding& finding = findings.emplace_back(measured_finding(id, Phase::setup, *outcome.fit));
    finding.cause = Cause::unmasked_padding;
    finding.statistic = "error";
    finding.error = share;
    finding.threshold = allowed;
    finding.evidence = {fmt::format(
        "it is {} in the reference and {} in the candidate, and the extra rows get a gradient",
        to_string(ours->shape), to_string(theirs->shape))};
    finding.explanation = fmt::format(
        "padding enters the computation unmasked; pad both runs alike{}, or waive this finding",
        flag.empty() ? "" : " with " + flag);
  }
  return findings;
}

}  // namespace ttrace
