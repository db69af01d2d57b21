#include "verdict.h"

#include <fmt/format.h>

#include <algorithm>

namespace ttrace {
namespace {

using State = Outcome::State;

/// With this much noise, a doubled tensor might pass.
constexpr double kNoisy = 0.5;

void gather(const Step& step, Report& report) {
  const bool waived = report.findings.empty() && !report.waived.empty();
  for (const Outcome& outcome : step.outcomes) {
    if (waived && (outcome.state == State::failed || outcome.state == State::missing)) {
      report.skipped.push_back({outcome.id(), "it differs downstream of a waived finding", true});
    } else if (outcome.fit) {
      report.compared.push_back({outcome.id(), outcome.phase, outcome.state == State::matched,
                                 outcome.fit->statistics(), outcome.fit->limits,
                                 step.aligner.describe(outcome.question, outcome.fit->hypothesis)});
    } else {
      report.skipped.push_back({outcome.id(), outcome.reason, outcome.state == State::excused});
    }
  }
  const auto has = [&](Role role) {
    return std::ranges::any_of(step.outcomes,
                               [&](const Outcome& o) { return o.id().role == role && o.fit; });
  };
  if (report.problem || !report.findings.empty()) return;
  if (!has(Role::gradient))
    add_note(report, fmt::format("step {} has no gradients, so only its forward pass was checked",
                                 step.reference.step()));
  else if (!has(Role::update))
    add_note(report, fmt::format("step {} made no update, so its optimizer was not checked",
                                 step.reference.step()));
}

void note_calibration(const Step& step, Report& report) {
  const auto& calibration = step.setting.plain;
  if (!calibration) return;
  if (step.tolerances.calibrated()) {
    report.calibration_runs = calibration->runs();
  } else if (calibration->format() != step.tolerances.format()) {
    add_note(
        report,
        fmt::format("the reference was calibrated for {}, but these runs round to {}: thresholds "
                    "are a priori",
                    to_string(calibration->format()), to_string(step.tolerances.format())));
  } else {
    add_note(report,
             "the calibration is of other steps, or of a run without FP8: thresholds are a priori");
  }
}

void note_formats(const Step& step, Report& report) {
  const DType ours = coarsest_format(step.reference, true);
  const DType theirs = coarsest_format(step.candidate, true);
  if (epsilon(theirs) > epsilon(ours)) {
    add_note(
        report,
        fmt::format("the candidate rounds to {} and the reference only to {}; that was taken as "
                    "intended, and widens the thresholds",
                    to_string(theirs), to_string(ours)));
  } else if (!step.candidate.fact("coarse_reduction").empty() &&
             step.reference.fact("coarse_reduction").empty()) {
    add_note(
        report,
        "the candidate's policy sums gradients in a 16-bit format; that was taken as intended");
  }
}

void note_patterns(const Catalog& catalog, Report& report) {
  if (const auto count = catalog.fact("outside_parameters"); !count.empty()) {
    add_note(report,
             fmt::format("the optimizer trains {} tensor(s) that are no parameters of the model; "
                         "those were not compared",
                         count));
  }
  for (const auto& [key, count] : catalog.files().front().header().facts) {
    const auto unused = [&, &name = key](const TraceFile& file) {
      return file.header().fact(name) == "0";
    };
    if ((key.starts_with("include:") || key.starts_with("exclude:")) &&
        std::ranges::all_of(catalog.files(), unused)) {
      add_note(report,
               fmt::format("the {} pattern '{}' matched nothing", key.substr(0, 7), key.substr(8)));
    }
  }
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

void add_note(Report& report, std::string text) {
  if (std::ranges::count(report.notes, text) == 0) report.notes.push_back(std::move(text));
}

void add_outcomes(const Step& step, bool first, Report& report) {
  gather(step, report);
  note_calibration(step, report);
  if (first) note_patterns(step.candidate, report);
  if (first) note_formats(step, report);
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
