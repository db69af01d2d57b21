#include "verdict.h"

#include <fmt/format.h>

#include <algorithm>

namespace ttrace {
namespace {

using State = Outcome::State;

/// With this much noise, a doubled tensor might pass.
constexpr double kNoisy = 0.5;

/// Only a gradient can show that what the candidate lacks of a parameter is mere padding.
bool is_cut_short(const Step& step, const Outcome& outcome) {
  const TensorId& id = outcome.id();
  if (id.role != Role::weight || !step.padded.contains(parameter_name(id)) ||
      step.statistics(id, Role::gradient) != nullptr) {
    return false;
  }
  const Alignment alignment = step.aligned(outcome).alignment;
  return element_count(alignment.reference.front().shape) >
         element_count(alignment.candidate.front().shape);
}

void measure_strength(Report& report) {
  std::vector<double> scales;
  std::vector<double> errors;
  for (const Comparison& tensor : report.compared) {
    if (!tensor.matches || tensor.phase == Phase::setup || tensor.phase == Phase::optimizer)
      continue;
    if (tensor.statistics.reference_norm == 0) continue;
    // A floor that stood in for the norm widens the limits by as much.
    const Statistics& s = tensor.statistics;
    const double floor = s.error > 0 ? s.difference_norm / s.error / s.reference_norm : 1;
    const double scale = std::min(tensor.limits.gain * floor * floor, tensor.limits.error * floor);
    if (scale >= kNoisy) {
      report.strength.noisy.push_back(tensor.id);
    } else {
      scales.push_back(scale);
      errors.push_back(tensor.limits.error * floor);
    }
  }
  if (scales.empty()) return;
  std::ranges::sort(scales);
  std::ranges::sort(errors);
  report.strength.scale = scales.back();
  report.strength.error = errors.back();
  report.strength.typical_scale = scales[scales.size() / 2];
  report.strength.typical_error = errors[errors.size() / 2];
}

}  // namespace

void add_outcomes(const Step& step, Report& report) {
  const std::size_t needed = report.compared.size() + step.outcomes.size();
  if (needed > report.compared.capacity())
    report.compared.reserve(needed + (report.compared.size() / 2));
  for (const Outcome& outcome : step.outcomes) {
    if (!outcome.fit || outcome.state == State::excused) {
      report.skipped.push_back({outcome.id(), outcome.reason, outcome.state == State::excused});
    } else if (outcome.state == State::matched && is_cut_short(step, outcome)) {
      report.skipped.push_back(
          {outcome.id(),
           "the candidate lacks a part of it, which no gradient shows to be padding"});
    } else {
      report.compared.push_back({outcome.id(), outcome.phase, outcome.state == State::matched,
                                 outcome.fit->statistics(), outcome.fit->limits,
                                 step.aligner.describe(outcome.question, outcome.fit->hypothesis)});
    }
  }
}

void draw_verdict(Report& report, const Rules& rules) {
  measure_strength(report);
  if (!report.problem) std::ranges::move(rules.unused(), std::back_inserter(report.notes));
  if (!report.findings.empty()) {
    report.problem.reset();
    report.verdict = Verdict::diverged;
    return;
  }
  const auto unexcused = std::ranges::count(report.skipped, false, &Skip::excused);
  if (!report.problem && unexcused > 0) {
    const Skip& first = *std::ranges::find(report.skipped, false, &Skip::excused);
    report.problem = {
        fmt::format("{} of the reference's tensors could not be compared", unexcused),
        {fmt::format("the first is {} in step {}: {}", to_string(first.id), first.id.step,
                     first.reason)},
        "capture the same in both runs, or list what may be left out under `ignore` in a rules "
        "file"};
  }
  const auto computed = [](const Comparison& tensor) { return tensor.phase != Phase::setup; };
  if (!report.problem && (!std::ranges::any_of(report.compared, computed) ||
                          std::ranges::count(report.compared, false, &Comparison::matches) > 0)) {
    report.problem = {
        "no result of the step was found to match", {}, "leave less out with the rules file"};
  }
  report.verdict = report.problem ? Verdict::incomparable : Verdict::match;
}

}  // namespace ttrace
