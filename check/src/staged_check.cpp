#include "staged_check.h"

#include <fmt/format.h>

#include <algorithm>

#include "ttrace/render.h"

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

/// A small fault in a module may first show in a parameter's gradient. In a late window, where the
/// weights have drifted, any fault may first show anywhere.
bool may_be_misplaced(const Report& report, const Steps& steps) {
  if (report.findings.empty() || report.isolated || !report.findings.front().excess) return false;
  const Finding& first = report.findings.front();
  constexpr std::array kVague = {Cause::unexplained, Cause::localized, Cause::offset};
  return steps.begin > 0 ||
         (first.phase == Phase::gradients && std::ranges::count(kVague, first.cause) > 0);
}

bool drew_same_masks(const Report& report) {
  const auto is_mask = [](const auto& tensor) {
    return tensor.id.role == Role::output && tensor.id.module.ends_with(kDropoutModule);
  };
  return std::ranges::any_of(report.compared, is_mask) &&
         std::ranges::none_of(report.skipped, is_mask);
}

/// Whether the report has findings that no threshold decided, so that no further run can help.
bool is_certain(const Report& report) {
  constexpr std::array kExact = {Cause::hyperparameter, Cause::initialization,
                                 Cause::repeated_shard, Cause::undeclared_shard,
                                 Cause::untied,         Cause::tied};
  if (report.findings.empty()) return false;
  const Finding& first = report.findings.front();
  return std::ranges::count(kExact, first.cause) > 0 ||
         first.evidence.front().kind == "other-setting";
}

}  // namespace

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
  recorder_.set_status("recording " + candidate_.folder.string());
  recorder_.record_finite_steps(candidate_);
  // Uncalibrated at first, so that no jobs are spent on runs that cannot be compared.
  ReferenceRuns::deactivate_calibration(*reference_);
  compare_runs();
  const bool other_weights = report_.remedy == Remedy::load_weights && report_.findings.empty();
  if (other_weights && !load_weights()) return;
  if (is_certain(report_)) return;
  const fs::path plain_reference = reference_->folder;
  const Report plain = report_;
  const auto with_dropout = turn_off_dropout();
  mask_padding();
  if (report_.verdict == Verdict::incomparable && report_.remedy != Remedy::replay_routing &&
      report_.remedy != Remedy::isolate)
    return;
  if (request_.calibrate && !candidate_.run.exact) calibrate();
  if (report_.remedy == Remedy::replay_routing) replay_routing();
  if (with_dropout && (report_.verdict == Verdict::match || report_.remedy == Remedy::isolate)) {
    audit_dropout(report_, plain_reference, *with_dropout, request_.options);
    if (report_.audited_masks == 0) notes_.push_back(Evidence{"no-mask-audited"});
    if (report_.verdict == Verdict::diverged) return;
    // The fault needs dropout on, as a missing factor of 1 / (1 - p) does.
    if (plain.verdict == Verdict::diverged && !padding_ && drew_same_masks(plain) &&
        !traits_of(plain_reference).may_hide_dropout &&
        !traits_of(*with_dropout).may_hide_dropout) {
      report_ = plain;
      notes_.clear();
      return;
    }
  }
  if (report_.verdict != Verdict::diverged && report_.remedy == Remedy::isolate) sharpen();
  should_narrow_ = request_.narrow && (may_be_misplaced(report_, candidate_.run.steps) ||
                                       !blamed_modules(report_).empty());
}

/// In isolation, neither depth nor drift widens the bounds. Its own calibration costs two more
/// jobs, so that is made only before a divergence is believed.
void StagedCheck::sharpen() {
  if (!has_room(1, Evidence{"no-room-to-sharpen"})) return;
  const fs::path earlier = candidate_.folder;
  start_follow_up("sharpened", "the bounds are wide");
  ReferenceRuns::deactivate_calibration(*reference_);
  Report found = recorder_.record_with_substitutes(candidate_, reference_->folder, earlier,
                                                   Substitution::activations, request_.options);
  if (found.verdict != Verdict::match && calibrated_) {
    if (!calibrate_isolation(0)) return;
    found = compare(reference_->folder, candidate_.folder, request_.options);
  }
  if (found.verdict == Verdict::diverged || report_.verdict != Verdict::match) {
    found.audited_masks = report_.audited_masks;
    report_ = std::move(found);
  } else if (found.verdict == Verdict::match) {
    report_.sensitivity = std::move(found.sensitivity);
    report_.isolated = true;
    notes_.push_back(Evidence{"matched-in-isolation"});
  } else {
    notes_.push_back(Evidence{"isolation-did-not-help"});
  }
}

/// Whether max-jobs has room for that and for so many more jobs.
bool StagedCheck::calibrate_isolation(int more_jobs) {
  const DType dtype = traits_of(candidate_.folder).prevailing_dtype;
  const int cost =
      calibrated_ ? ReferenceRuns::calibration_jobs(*reference_, dtype, Mode::isolated) : 0;
  if (!has_room(cost + more_jobs, Evidence{"no-room-to-isolate"})) return false;
  ReferenceRuns::deactivate_calibration(*reference_);
  if (calibrated_) {
    for (const Mode mode : {Mode::plain, Mode::isolated})
      references_.calibrate(*reference_, dtype, mode);
  }
  return true;
}

void StagedCheck::start_follow_up(const std::string& suffix, const std::string& why) {
  candidate_ = candidate_.follow_up(suffix);
  recorder_.set_status(fmt::format("{}; recording {}", why, candidate_.folder.string()));
}

void StagedCheck::compare_runs() {
  recorder_.set_status("comparing");
  report_ = compare(reference_->folder, candidate_.folder, request_.options);
}

bool StagedCheck::load_weights() {
  // What was found of the candidate's own weights is not in the reports that follow.
  waived_ = report_.waived;
  std::ranges::copy_if(report_.notes, std::back_inserter(notes_),
                       [](const Evidence& note) { return note.kind == "weights-start-equal"; });
  start_follow_up("loaded", "the starting weights differ");
  candidate_.weights_from = reference_->folder;
  try {
    recorder_.record(candidate_);
  } catch (const Error& error) {
    waived_.clear();
    notes_.push_back(Evidence{"loading-failed", {{"why", error.what()}}});
    return false;
  }
  compare_runs();
  return true;
}

/// Returns the candidate's trace with dropout on, if it recorded one with dropout off. If only one
/// run has dropout, that is a real difference, so it stays on.
std::optional<fs::path> StagedCheck::turn_off_dropout() {
  if (report_.verdict == Verdict::match || !traits_of(reference_->folder).has_dropout ||
      (report_.verdict == Verdict::incomparable && report_.remedy == Remedy::none)) {
    return std::nullopt;
  }
  if (!traits_of(candidate_.folder).has_dropout) return std::nullopt;
  fs::path with_dropout = candidate_.folder;
  reference_ =
      &references_.altered(*reference_, "no-dropout", [](Run& run) { run.without_dropout = true; });
  ReferenceRuns::deactivate_calibration(*reference_);
  start_follow_up("no-dropout", "dropout masks differ between layouts");
  candidate_.run.without_dropout = true;
  recorder_.record(candidate_);
  compare_runs();
  notes_.push_back(Evidence{"dropout-turned-off"});
  return with_dropout;
}

/// Padding that enters the softmax changes the loss, and so would hide every other fault.
void StagedCheck::mask_padding() {
  const auto& findings = report_.findings.empty() ? report_.waived : report_.findings;
  const auto found = std::ranges::find(findings, Cause::unmasked_padding, &Finding::cause);
  if (found == findings.end() || !has_room(1, Evidence{"no-room-to-mask"})) return;
  const auto rows = [&](std::size_t field) {
    return std::get<Shape>(found->evidence.front().fields.at(field).value).front();
  };
  const Padding padding{std::max(rows(0), rows(1)), std::min(rows(0), rows(1))};
  if (padding.size == padding.kept) return;
  Finding finding = *found;
  const Report unmasked = report_;
  const Recording* const reference = reference_;
  const Recording candidate = candidate_;
  const auto mask = [&](Run& run) { run.masked_padding = padding; };
  if (rows(0) > rows(1)) {
    reference_ = &references_.altered(*reference_, fmt::format("masked-{}", padding.kept), mask);
    ReferenceRuns::deactivate_calibration(*reference_);
  } else {
    start_follow_up("masked", "the vocabulary is padded further");
    mask(candidate_.run);
    recorder_.record(candidate_);
  }
  compare_runs();
  if (std::ranges::count(report_.findings, Cause::unmasked_padding, &Finding::cause) +
          std::ranges::count(report_.waived, Cause::unmasked_padding, &Finding::cause) >
      0) {
    // What is padded is no vocabulary, or its logits are out of reach.
    report_ = unmasked;
    reference_ = reference;
    candidate_ = candidate;
    return;
  }
  padding_ = std::move(finding);
  notes_.push_back(Evidence{"padding-masked", {{"kept", padding.kept}}});
}

void StagedCheck::calibrate() {
  const DType dtype = traits_of(candidate_.folder).prevailing_dtype;
  const int cost = ReferenceRuns::calibration_jobs(*reference_, dtype, Mode::plain);
  const int replays = report_.remedy == Remedy::replay_routing ? 1 : 0;
  const Evidence no_room{"no-room-to-calibrate", {{"runs", cost}}};
  if (cost > 0 && !has_room(cost + replays, no_room)) return;
  references_.calibrate(*reference_, dtype, Mode::plain);
  calibrated_ = true;
  compare_runs();
}

void StagedCheck::replay_routing() {
  const fs::path earlier = candidate_.folder;
  start_follow_up("routed", "routing differs at ties");
  report_ = recorder_.record_with_substitutes(candidate_, reference_->folder, earlier,
                                              Substitution::routing, request_.options);
}

/// The verdict is known already, so a run that fails here only adds a note.
void StagedCheck::narrow_down(Report& report) {
  try {
    if (should_narrow_) isolate(report);
  } catch (const Error& error) {
    notes_.push_back(Evidence{"narrowing-failed", {{"why", error.what()}}});
  }
  // The runs before the last have shown what it alone could not.
  for (Evidence& note : report.notes) {
    if (note.kind == "weights-loaded") note = Evidence{"weights-loaded-after-check"};
  }
  std::erase_if(report.notes, [](const Evidence& note) { return note.kind == "steps-restarted"; });
  report.waived.insert(report.waived.begin(), waived_.begin(), waived_.end());
  report.notes.insert(report.notes.end(), notes_.begin(), notes_.end());
}

void StagedCheck::isolate(Report& report) {
  if (!calibrate_isolation(1)) return;
  const int end = report.findings.at(padding_ && padding_->waiver.empty() ? 1 : 0).step + 1;
  CompareOptions options = request_.options;
  options.steps = {candidate_.run.steps.begin, end};
  const fs::path earlier = candidate_.folder;
  candidate_.run.ops = candidate_names(blamed_modules(report));
  start_follow_up("isolated", "narrowing it down");
  candidate_.run.steps.end = end;
  Report found = recorder_.record_with_substitutes(candidate_, reference_->folder, earlier,
                                                   Substitution::activations, options);
  if (found.verdict != Verdict::diverged) {
    notes_.push_back(Evidence{"not-in-isolation"});
    return;
  }
  report = with_padding(std::move(found));
  find_op(report, options);
}

/// Records the blamed modules' ops in the reference, and in the candidate unless it has them.
void StagedCheck::find_op(Report& report, CompareOptions options) {
  Recording with_ops = reference_->follow_up("ops");
  with_ops.folder = candidate_.folder.parent_path() / with_ops.folder.filename();
  with_ops.log = with_ops.folder.string() + ".log";
  with_ops.run.steps.end = options.steps->end;
  with_ops.run.ops = blamed_modules(report);
  const auto ops = candidate_names(with_ops.run.ops);
  const bool has_ops = std::ranges::includes(candidate_.run.ops, ops);
  if (with_ops.run.ops.empty() || !has_room(has_ops ? 1 : 2, Evidence{"no-room-for-ops"})) return;
  if (!has_ops) {
    candidate_.run.ops = ops;
    candidate_.overwrite = true;
    recorder_.record_with_substitutes(candidate_, reference_->folder, candidate_.folder,
                                      Substitution::activations, options);
  }
  recorder_.set_status("looking for the op; recording " + with_ops.folder.string());
  recorder_.record(with_ops);
  options.reference_ops = with_ops.folder;
  Report found = compare(reference_->folder, candidate_.folder, options);
  if (found.verdict == Verdict::diverged) report = with_padding(std::move(found));
}

bool StagedCheck::has_room(int jobs, Evidence otherwise) {
  if (recorder_.can_launch(jobs)) return true;
  notes_.push_back(std::move(otherwise));
  return false;
}

std::set<std::string> StagedCheck::candidate_names(const std::set<std::string>& modules) const {
  std::set<std::string> names = traits_of(candidate_.folder).modules;
  names.emplace("");
  std::erase_if(names, [&](const std::string& name) {
    return !modules.contains(request_.options.rules.rename(name));
  });
  return names;
}

}  // namespace ttrace
