#include "notes.h"

#include <fmt/format.h>

#include <algorithm>
#include <unordered_set>

#include "idle_replicas.h"
#include "scan.h"

namespace ttrace {
namespace {

void note_phases(const Step& step, Report& report) {
  const auto has = [&](Role role) {
    return std::ranges::any_of(step.outcomes, [&](const Outcome& o) {
      return o.id().role == role && (o.fit || !is_zero(o.tensor().shards));
    });
  };
  if (!has(Role::gradient))
    add_note(report, fmt::format("step {} has no gradients, so only its forward pass was checked",
                                 step.reference.step()));
  else if (!has(Role::update))
    add_note(report, fmt::format("step {} made no update, so its optimizer was not checked",
                                 step.reference.step()));
}

/// What the reference lacks has nothing to be compared with.
void note_extras(const Step& step, Report& report) {
  std::unordered_set<const Tensor*> paired;
  for (const Outcome& outcome : step.outcomes) paired.insert(outcome.question.candidate);
  std::vector<const Tensor*> extras;
  for (const Tensor* tensor : step.candidate.tensors()) {
    if (!paired.contains(tensor) && step.reference.find(tensor->id) == nullptr &&
        !is_mark(tensor->id.module) && !step.rules.ignores(tensor->id)) {
      extras.push_back(tensor);
    }
  }
  if (extras.empty()) return;
  add_note(report,
           fmt::format(
               "only the candidate has {}{}; that was not compared", to_string(extras.front()->id),
               extras.size() > 1 ? fmt::format(" and {} more in a step", extras.size() - 1) : ""));
}

void note_padding(const Step& step, Report& report) {
  if (step.padded.empty()) return;
  add_note(
      report,
      fmt::format(
          "the size of {}{} differs between the runs; that was taken for padding",
          *step.padded.begin(),
          step.padded.size() > 1 ? fmt::format(" and of {} more", step.padded.size() - 1) : ""));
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
  if (uses_fp8(step.candidate) && !uses_fp8(step.reference)) {
    add_note(report,
             "the candidate casts to FP8 and the reference does not; that was taken as intended, "
             "and widens the thresholds");
  } else if (epsilon(theirs) > epsilon(ours)) {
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

}  // namespace

void add_note(Report& report, std::string text) {
  if (std::ranges::count(report.notes, text) == 0) report.notes.push_back(std::move(text));
}

void add_notes(const Step& step, bool first, Report& report) {
  if (!report.problem && report.findings.empty()) {
    note_phases(step, report);
    note_extras(step, report);
    note_padding(step, report);
    if (leaves_replicas_behind(step)) {
      add_note(report,
               "some ranks do not update all parameters that they hold; that was taken for a "
               "sharded optimizer, whose results only a later step shows to have reached them");
    }
  }
  note_calibration(step, report);
  if (first) note_patterns(step.candidate, report);
  if (first) note_formats(step, report);
}

}  // namespace ttrace
