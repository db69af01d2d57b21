// The stages that look closer: at whole tensors, in isolation, and at single ops.
#include <fmt/format.h>

#include <algorithm>

#include "report_queries.h"
#include "staged_check.h"

namespace ttrace {
namespace {

namespace fs = std::filesystem;
using Mode = Calibration::Mode;

/// Each recording of whole layers may move the blame to a layer that is still sketched.
constexpr int kMaxWholeRounds = 3;

}  // namespace

/// Records whole what the sketches cannot settle. That gives the cause and the op, or clears it.
void StagedCheck::look_past_sketches() {
  Traits traits = traits_of(reference_->folder);
  traits.modules.merge(traits.owners);
  // Only isolation sees past wide bounds or drift, and it takes every tensor whole.
  const auto needs_isolation = [&] {
    if (!report_.can_substitute) return false;
    const bool wide = report_.verdict != Verdict::diverged && report_.remedy == Remedy::isolate;
    if (wide && report_.verdict == Verdict::incomparable) return true;
    return traits.whole_bytes <= kLargeStepBytes &&
           ((wide && candidate_.run.steps.begin > 0) ||
            (request_.narrow && may_be_misplaced(report_, candidate_.run.steps)));
  };
  std::set<std::string> whole;
  for (int round = 0; round < kMaxWholeRounds && !needs_isolation(); ++round) {
    auto modules = layers_in_doubt(report_, traits.modules);
    if ((report_.verdict == Verdict::diverged && !request_.narrow) ||
        std::ranges::includes(whole, modules) || !has_room(2, Evidence{"no-room-for-whole"}))
      break;
    whole.merge(modules);
    const std::string key =
        fmt::format("{} {}", fmt::join(whole, " "), fmt::join(blamed_modules(report_), " "));
    record_whole(fmt::format("whole-{:08x}", checksum(std::as_bytes(std::span(key))) >> 32U),
                 whole);
  }
  if (needs_isolation() && has_room(3, Evidence{"no-room-for-whole"})) {
    record_whole("whole", {});
    notes_.push_back(Evidence{"all-recorded-whole"});
    return;
  }
  if (!whole.empty()) {
    const auto first = std::ranges::find_if_not(whole, &std::string::empty);
    notes_.push_back(
        Evidence{"recorded-whole",
                 {{"first", first != whole.end() ? *first : ""}, {"more", whole.size() - 1}}});
  }
  if (report_.verdict == Verdict::match && report_.remedy == Remedy::isolate)
    notes_.push_back(Evidence{"wide-sketches"});
}

/// With no modules, all of them.
void StagedCheck::record_whole(const std::string& suffix, const std::set<std::string>& modules) {
  print_finding();
  const auto ops = modules.empty() ? modules : blamed_modules(report_);
  const auto alter = [&](Run& run) {
    run.keeps_weights = false;
    run.whole = modules;
    run.ops = ops;
    if (modules.empty()) run.sketching = Sketching::never;
  };
  reference_ = &references_.altered(*reference_, suffix, alter);
  ReferenceRuns::deactivate_calibration(*reference_);
  const auto their_modules = candidate_names(modules);
  const auto their_ops = candidate_names(ops);
  start_follow_up(suffix, "looking closer than a sketch can");
  alter(candidate_.run);
  candidate_.run.whole = their_modules;
  candidate_.run.ops = their_ops;
  candidate_.run.substitution = Substitution::none;
  recorder_.record(candidate_);
  calibrated_ = false;
  compare_runs();
  settle();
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
  if (found.verdict != Verdict::match && request_.calibrate && !candidate_.run.exact) {
    calibrated_ = true;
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
  int cost = 0;
  for (const Mode mode : {Mode::plain, Mode::isolated})
    cost += calibrated_ ? ReferenceRuns::calibration_jobs(*reference_, dtype, mode) : 0;
  if (!has_room(cost + more_jobs, Evidence{"no-room-to-isolate"})) return false;
  ReferenceRuns::deactivate_calibration(*reference_);
  if (calibrated_) {
    for (const Mode mode : {Mode::plain, Mode::isolated})
      references_.calibrate(*reference_, dtype, mode);
  }
  return true;
}

/// The verdict is known already, so a run that fails here only adds a note.
void StagedCheck::narrow_down(Report& report) {
  try {
    if (should_narrow_) report.can_substitute ? isolate(report) : compile_by_layer(report);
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

/// Smaller graphs have more borders to compare.
void StagedCheck::compile_by_layer(Report& report) {
  if (!has_room(1, Evidence{"no-room-to-isolate"})) return;
  start_follow_up("by-layer", "narrowing it down");
  candidate_.run.split_compiled = blamed_regions(report);
  recorder_.record(candidate_);
  Report found = compare(reference_->folder, candidate_.folder, request_.options);
  const bool shows = found.verdict == Verdict::diverged;
  notes_.push_back(shows ? Evidence{"compiled-by-layer"} : Evidence{"not-by-layer"});
  if (shows) report = with_padding(std::move(found));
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
  recorder_.announce_job("looking for the op; recording " + with_ops.folder.string());
  recorder_.record(with_ops);
  options.reference_ops = with_ops.folder;
  Report found = compare(reference_->folder, candidate_.folder, options);
  if (found.verdict == Verdict::diverged) report = with_padding(std::move(found));
}

}  // namespace ttrace
