#include "staged_check.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "report_queries.h"
#include "ttrace/render.h"

namespace ttrace {

namespace fs = std::filesystem;

StagedCheck::StagedCheck(const Gate::Candidate& request, const fs::path& folder,
                         ReferenceRuns& references, Recorder& recorder)
    : request_(request),
      references_(references),
      recorder_(recorder),
      reference_(&references.plain()),
      candidate_{.command = {"sh", "-c", request.command},
                 .folder = folder / "candidate",
                 .log = folder / "candidate.log",
                 .run = reference_->run,
                 .rules = request.options.rules,
                 .timeout = request.timeout} {}

Report StagedCheck::reach_verdict() {
  try {
    run_stages();
  } catch (const Error& error) {
    report_ = {.problem = error.problem()};
  }
  return with_padding(std::move(report_));
}

/// The runs after it had the padding masked, so their report is on all the rest.
Report StagedCheck::with_padding(Report report) const {
  if (!padding_) return report;
  std::erase_if(report.notes, [](const Evidence& note) {
    return note.kind == "padded" || note.kind == "unused-rule";
  });
  auto& findings = padding_->waiver.empty() ? report.findings : report.waived;
  findings.insert(findings.begin(), *padding_);
  if (!padding_->waiver.empty()) return report;
  if (const auto problem = problem_of(report))
    report.notes.push_back(Evidence{"rest-not-compared", {{"why", problem->summary}}});
  report.problem.reset();
  report.verdict = Verdict::diverged;
  return report;
}

void StagedCheck::run_stages() {
  if (references_.sketched_by_size()) {
    const auto bytes = static_cast<double>(traits_of(reference_->folder).whole_bytes);
    notes_.push_back(Evidence{"sketched-by-size", {{"gigabytes", bytes / 1e9}}});
  }
  // Uncalibrated at first, so that no jobs are spent on runs that cannot be compared.
  ReferenceRuns::deactivate_calibration(*reference_);
  record_candidate();
  pair_by_value();
  if (!make_comparable()) return;
  settle();
  if (report_.sketched) {
    const Report sketched = report_;
    try {
      look_past_sketches();
    } catch (const Error& error) {
      report_ = sketched;
      notes_.push_back(Evidence{"narrowing-failed", {{"why", error.what()}}});
    }
  }
  if (!audit_masks()) return;
  if (!report_.can_substitute) {
    should_narrow_ = request_.narrow && !blamed_regions(report_).empty();
    if (should_narrow_) print_finding();
    return;
  }
  if (report_.sketched) return;
  if (report_.verdict != Verdict::diverged && report_.remedy == Remedy::isolate) sharpen();
  should_narrow_ = request_.narrow && (may_be_misplaced(report_, candidate_.run.steps) ||
                                       !blamed_modules(report_).empty());
  if (should_narrow_) print_finding();
}

/// A job that resumes from a checkpoint counts its steps from 0.
void StagedCheck::record_candidate() {
  const Steps steps = candidate_.run.steps;
  candidate_.run.saves_checkpoints = false;
  const auto count_from = [&](int offset) {
    candidate_.run.steps = {std::max(steps.begin - offset, 0), std::max(steps.end - offset, 1)};
  };
  count_from(request_.options.step_offset.value_or(0));
  const bool may_resume = steps.begin > 0 && !request_.options.step_offset;
  recorder_.announce_job("recording " + candidate_.folder.string());
  recorder_.record_finite_steps(candidate_);
  compare_runs();
  if (!may_resume || !is_at_another_step(report_) || !recorder_.can_launch(1)) return;

  const Report report = report_;
  const Recording recording = candidate_;
  start_follow_up("resumed", "it may resume from a checkpoint");
  count_from(steps.begin);
  recorder_.record(candidate_);
  compare_runs();
  if (report_.step_offset > 0) return;
  report_ = report;
  candidate_ = recording;
}

/// Sketches do not tell which weights of a port are which.
void StagedCheck::pair_by_value() {
  constexpr std::int64_t kMaxPortBytes = 16 * kLargeStepBytes;
  if (report_.sketched && references_.sketched_by_size() && has_problem(report_, "other-names") &&
      traits_of(reference_->folder).whole_bytes <= kMaxPortBytes &&
      has_room(2, Evidence{"no-room-for-whole"})) {
    record_whole("whole", {});
    notes_ = {Evidence{"all-recorded-whole"}};
  }
}

/// Replays the routing and calibrates, as far as that can change the report.
void StagedCheck::settle() {
  if (report_.remedy == Remedy::replay_routing) replay_routing();
  if (!request_.calibrate || candidate_.run.exact ||
      (report_.verdict == Verdict::incomparable && report_.remedy != Remedy::replay_routing &&
       report_.remedy != Remedy::isolate))
    return;
  calibrate();
  if (report_.remedy == Remedy::replay_routing && candidate_.run.substitution == Substitution::none)
    replay_routing();
}

/// It does not if the thresholds at both ends of what it could give lead to the same outcome.
bool StagedCheck::needs_calibration() {
  CompareOptions options = request_.options;
  options.tight = true;
  Report tight = compare(reference_->folder, candidate_.folder, options);
  if (tight.waived.size() != report_.waived.size()) return true;
  if (tight.verdict == Verdict::match) {
    report_ = std::move(tight);
    return false;
  }
  return !is_beyond_doubt(report_) || tight.findings.empty() ||
         tight.findings.front().tensor != report_.findings.front().tensor;
}

void StagedCheck::calibrate() {
  const DType dtype = traits_of(candidate_.folder).prevailing_dtype;
  const int cost = ReferenceRuns::calibration_jobs(*reference_, dtype, Calibration::Mode::plain);
  if (cost > 0) {
    if (!(request_.always_calibrate || needs_calibration()) ||
        !has_room(cost, Evidence{"no-room-to-calibrate", {{"runs", cost}}}))
      return;
    print_finding();
  }
  references_.calibrate(*reference_, dtype, Calibration::Mode::plain);
  calibrated_ = true;
  compare_runs();
}

void StagedCheck::replay_routing() {
  if (!report_.can_substitute) return;
  const fs::path earlier = candidate_.folder;
  start_follow_up("routed", "routing differs at ties");
  candidate_.run.substitution = Substitution::routing;
  report_ = recorder_.record_with_substitutes(candidate_, reference_->folder, earlier,
                                              Substitution::routing, request_.options);
}

/// Checks the runs that had dropout on. Returns false if that has found the fault.
bool StagedCheck::audit_masks() {
  if (!with_dropout_ || (report_.verdict != Verdict::match && report_.remedy != Remedy::isolate))
    return true;
  if (!report_.can_substitute) {
    notes_.push_back(Evidence{"dropout-not-audited"});
    return true;
  }
  const auto& [reference, candidate, report] = *with_dropout_;
  audit_dropout(report_, reference, candidate, request_.options);
  if (report_.audited_masks == 0) notes_.push_back(Evidence{"no-mask-audited"});
  if (report_.verdict == Verdict::diverged) return false;
  // The fault needs dropout on, as a missing factor of 1 / (1 - p) does.
  if (report.verdict == Verdict::diverged && !padding_ && drew_same_masks(report) &&
      !traits_of(reference).may_hide_dropout && !traits_of(candidate).may_hide_dropout) {
    report_ = report;
    notes_.clear();
    return false;
  }
  return true;
}

void StagedCheck::start_follow_up(const std::string& suffix, const std::string& why) {
  candidate_ = candidate_.follow_up(suffix);
  recorder_.announce_job(fmt::format("{}; recording {}", why, candidate_.folder.string()));
}

void StagedCheck::compare_runs() {
  recorder_.set_status("comparing");
  report_ = compare(reference_->folder, candidate_.folder, request_.options);
}

void StagedCheck::print_finding() {
  if (report_.verdict != Verdict::diverged) return;
  const std::string text = "found so far: " + brief(report_);
  if (std::exchange(printed_, text) != text) recorder_.print(text);
}

bool StagedCheck::has_room(int jobs, Evidence otherwise) {
  if (recorder_.can_launch(jobs)) return true;
  notes_.push_back(std::move(otherwise));
  return false;
}

std::set<std::string> StagedCheck::candidate_names(const std::set<std::string>& modules) const {
  Traits traits = traits_of(candidate_.folder);
  std::set<std::string> names = std::move(traits.modules);
  names.merge(traits.owners);
  names.emplace("");
  std::erase_if(names, [&](const std::string& name) {
    return !modules.contains(request_.options.rules.rename(name));
  });
  return names;
}

}  // namespace ttrace
