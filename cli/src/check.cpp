#include "check.h"

#include <fmt/format.h>

#include <algorithm>

#include "console.h"
#include "follow_up.h"

namespace ttrace {
namespace {

namespace fs = std::filesystem;
using Mode = Calibration::Mode;

std::set<std::string> blamed_modules(const Report& report) {
  std::set<std::string> modules;
  for (const Finding& finding : report.findings) {
    if (finding.phase == Phase::forward || finding.phase == Phase::backward)
      modules.insert(finding.module);
  }
  return modules;
}

}  // namespace

Checker::Checker(const Gate::Candidate& request, fs::path folder, ReferenceRuns& references,
                 Budget& budget)
    : request_(request),
      folder_(std::move(folder)),
      references_(references),
      budget_(budget),
      reference_(&references.plain()),
      candidate_{.command = {"sh", "-c", request.command},
                 .folder = folder_ / "candidate",
                 .log = folder_ / "candidate.log",
                 .run = reference_->run,
                 .rules = request.options.rules,
                 .timeout = request.timeout,
                 .budget = &budget} {}

Report Checker::judge() {
  try {
    reach_verdict();
  } catch (const Error& error) {
    report_ = {.problem = error.problem()};
  }
  return std::move(report_);
}

void Checker::reach_verdict() {
  set_activity("recording " + candidate_.folder.string());
  record(candidate_);
  // A first look, so that nothing is calibrated for runs that cannot be compared.
  ReferenceRuns::put_calibration_away(*reference_);
  compare_again();
  if (report_.remedy == Remedy::load_weights && !load_weights()) return;
  const fs::path plain_reference = reference_->folder;
  const auto with_dropout = turn_off_dropout();
  if (report_.verdict == Verdict::incomparable && report_.remedy != Remedy::replay_choices) return;
  if (request_.calibrate) calibrate();
  if (report_.remedy == Remedy::replay_choices) {
    const fs::path earlier = candidate_.folder;
    move_on("routed", "routing differs at ties");
    report_ = record_with_substitutes(candidate_, reference_->folder, earlier,
                                      Substitution::choices, request_.options);
  }
  if (report_.verdict == Verdict::match && with_dropout) {
    audit_dropout(report_, plain_reference, *with_dropout, request_.options);
    if (report_.audited_masks == 0)
      notes_.emplace_back("with dropout on, no mask could be audited");
  } else {
    narrows_ = request_.narrow && !blamed_modules(report_).empty();
  }
}

void Checker::move_on(const std::string& suffix, const std::string& why) {
  candidate_ = sequel(candidate_, suffix);
  set_activity(fmt::format("{}; recording {}", why, candidate_.folder.string()));
}

void Checker::compare_again() {
  set_activity("comparing");
  report_ = compare(reference_->folder, candidate_.folder, request_.options);
}

bool Checker::load_weights() {
  move_on("loaded", "the starting weights are unrelated");
  candidate_.weights_from = reference_->folder;
  try {
    record(candidate_);
  } catch (const Error& error) {
    notes_.push_back("loading the reference's weights failed: " + std::string(error.what()));
    return false;
  }
  compare_again();
  return true;
}

/// Returns the candidate's trace with dropout on, if there is now one with it off. Dropout in the
/// candidate alone is a difference between the two, and stays.
std::optional<fs::path> Checker::turn_off_dropout() {
  if (report_.verdict == Verdict::match || !traits_of(reference_->folder).has_dropout ||
      (report_.verdict == Verdict::incomparable && report_.remedy == Remedy::none)) {
    return std::nullopt;
  }
  if (!traits_of(candidate_.folder).has_dropout) return std::nullopt;
  fs::path with_dropout = candidate_.folder;
  reference_ = &references_.without_dropout();
  ReferenceRuns::put_calibration_away(*reference_);
  move_on("no-dropout", "dropout masks differ between layouts");
  candidate_.run.without_dropout = true;
  record(candidate_);
  compare_again();
  notes_.emplace_back("the tensors were compared with dropout turned off in both runs");
  return with_dropout;
}

void Checker::calibrate() {
  const DType format = traits_of(candidate_.folder).format;
  const int cost = ReferenceRuns::cost(*reference_, format, Mode::plain);
  const int replays = report_.remedy == Remedy::replay_choices ? 1 : 0;
  if (cost > 0 && !budget_.affords(cost + replays)) {
    notes_.push_back(fmt::format(
        "max-jobs left no room for {} calibration runs, so smaller faults may have passed", cost));
    return;
  }
  references_.calibrate(*reference_, format, Mode::plain);
  calibrated_ = true;
  compare_again();
}

/// The verdict stands already, so a follow-up run that fails only leaves the report as it is.
void Checker::narrow(Report& report) {
  try {
    if (narrows_) isolate(report);
  } catch (const Error& error) {
    notes_.push_back("narrowing it down failed: " + std::string(error.what()));
  }
  report.notes.insert(report.notes.end(), notes_.begin(), notes_.end());
}

void Checker::isolate(Report& report) {
  const DType format = traits_of(candidate_.folder).format;
  const auto has_room = [&](int jobs, std::string_view aim) {
    if (!budget_.affords(jobs)) notes_.push_back(fmt::format("max-jobs left no room to {}", aim));
    return budget_.affords(jobs);
  };
  const int cost = calibrated_ ? ReferenceRuns::cost(*reference_, format, Mode::isolated) : 0;
  if (!has_room(cost + 1, "isolate the modules")) return;
  ReferenceRuns::put_calibration_away(*reference_);
  if (calibrated_) {
    for (const Mode mode : {Mode::plain, Mode::isolated})
      references_.calibrate(*reference_, format, mode);
  }
  const int end = report.findings.front().step + 1;
  CompareOptions options = request_.options;
  options.steps = {candidate_.run.steps.begin, end};
  const fs::path earlier = candidate_.folder;
  candidate_.run.ops = own_names(blamed_modules(report));
  move_on("isolated", "narrowing it down");
  candidate_.run.steps.end = end;
  Report found = record_with_substitutes(candidate_, reference_->folder, earlier,
                                         Substitution::activations, options);
  if (found.verdict != Verdict::diverged) {
    notes_.emplace_back("the fault did not show when each module ran on the reference's tensors");
    return;
  }
  report = std::move(found);

  Recording with_ops = sequel(*reference_, "ops");
  with_ops.folder = folder_ / with_ops.folder.filename();
  with_ops.log = with_ops.folder.string() + ".log";
  with_ops.run.steps.end = end;
  with_ops.run.ops = blamed_modules(report);
  const auto ops = own_names(with_ops.run.ops);
  const bool has_ops = std::ranges::includes(candidate_.run.ops, ops);
  if (with_ops.run.ops.empty() || !has_room(has_ops ? 1 : 2, "look for the op")) return;
  if (!has_ops) {
    candidate_.run.ops = ops;
    candidate_.overwrite = true;
    std::ignore = record_with_substitutes(candidate_, reference_->folder, candidate_.folder,
                                          Substitution::activations, options);
  }
  set_activity("looking for the op; recording " + with_ops.folder.string());
  record(with_ops);
  options.reference_ops = with_ops.folder;
  found = compare(reference_->folder, candidate_.folder, options);
  if (found.verdict == Verdict::diverged) report = std::move(found);
}

/// The candidate's names for modules of the reference.
std::set<std::string> Checker::own_names(const std::set<std::string>& modules) const {
  std::set<std::string> names = traits_of(candidate_.folder).modules;
  names.emplace("");
  std::erase_if(names, [&](const std::string& name) {
    return !modules.contains(request_.options.rules.rename(name));
  });
  return names;
}

}  // namespace ttrace
