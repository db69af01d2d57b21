#include "reference_runs.h"

#include <fmt/format.h>

#include "ttrace/trace.h"

namespace ttrace {
namespace {

namespace fs = std::filesystem;
using Mode = Calibration::Mode;

/// The subfolder of a recording that holds its calibration for each dtype.
constexpr std::string_view kCalibrations = "calibrations";

fs::path key_file(const fs::path& recording) { return recording.string() + ".key"; }

std::string run_line(const fs::path& recording) {
  return fmt::format("run {}\n", read_run(recording).value_or(Run()).id);
}

std::string step_list(const fs::path& recording) {
  return fmt::format("step {}\n", fmt::join(Trace(recording).steps(), ", "));
}

fs::path active_calibration(const fs::path& recording, Mode mode) {
  return recording / (mode == Mode::plain ? kCalibrationFile : kIsolatedCalibrationFile);
}

fs::path stored_calibration(const fs::path& recording, DType candidate_dtype, Mode mode) {
  return recording / kCalibrations /
         fmt::format("{}{}.json", to_string(coarser(traits_of(recording).dtype, candidate_dtype)),
                     mode == Mode::plain ? "" : "-isolated");
}

/// The recordings of this name that earlier checks kept, newest first.
auto kept_recordings(const fs::path& runs, const fs::path& name) {
  std::multimap<fs::file_time_type, fs::path, std::greater<>> by_age;
  for (const auto& check : fs::directory_iterator(runs)) {
    std::error_code error;
    const auto time = fs::last_write_time(key_file(check.path() / name), error);
    if (!error) by_age.emplace(time, check.path() / name);
  }
  return by_age;
}

/// No file of a trace is ever changed in place, so two checks can share one, and either's folder
/// can be deleted.
void link_or_copy(const fs::path& from, const fs::path& to) {
  std::error_code error;
  fs::create_hard_link(from, to, error);
  if (error) fs::copy_file(from, to);
}

/// Throws if the kept recording is not whole, or not the one that its key was written for.
void link_recording(const fs::path& kept, const fs::path& folder, const std::string& contents) {
  fs::create_directories(folder / kCalibrations);
  for (const auto& entry : fs::directory_iterator(kept)) {
    const std::string name = entry.path().filename().string();
    if (name == kRunFile || (is_trace_file(name) && name.starts_with("step")))
      link_or_copy(entry.path(), folder / name);
  }
  if (!contents.starts_with(run_line(folder)))
    throw Error("it no longer holds the run that was kept", {}, "");
  std::error_code ignored;
  for (const auto& entry : fs::directory_iterator(kept / kCalibrations, ignored)) {
    if (entry.path().extension() != ".json") continue;
    const auto mode =
        entry.path().stem().string().ends_with("-isolated") ? Mode::isolated : Mode::plain;
    write_text(active_calibration(folder, mode), read_text(entry.path()));
    std::ignore = Calibration::load(folder, mode);
    fs::rename(active_calibration(folder, mode), folder / kCalibrations / entry.path().filename());
  }
  const Trace trace(folder);
  for (const int step : trace.steps()) {
    for (const TraceFile& file : trace.open(step)) file.verify();
  }
  if (contents != run_line(folder) + step_list(folder)) throw Error("a step is missing", {}, "");
  fs::copy_file(kept.string() + ".log", folder.string() + ".log", ignored);
}

/// A resumed candidate needs the steps after its checkpoint.
std::optional<Steps> wanted_steps(const Gate& gate) {
  if (gate.steps) return gate.steps;
  if (gate.forward_only) return Steps{0, 1};
  std::set<int> offsets;
  for (const auto& candidate : gate.candidates)
    offsets.insert(candidate.options.step_offset.value_or(0));
  if (offsets.empty() || *offsets.rbegin() == 0) return std::nullopt;
  return Steps{*offsets.begin(), *offsets.rbegin() + Steps().end};
}

}  // namespace

Run first_run(const Gate& gate) {
  constexpr int kMaxSteps = 10;
  constexpr double kMaxLossScale = 0x1p16;  // Where torch starts it.
  Run run{.steps = wanted_steps(gate).value_or(Steps{0, kMaxSteps}),
          .stops = true,
          .exact = gate.exact,
          .sketching = gate.sketching,
          .max_loss_scale = kMaxLossScale,
          .forward_only = gate.forward_only};
  const auto resumes = [](const auto& candidate) { return candidate.options.step_offset > 0; };
  run.saves_checkpoints = run.steps.begin > 0 || std::ranges::any_of(gate.candidates, resumes);
  if (!wanted_steps(gate)) run.learning_steps = Steps().end;
  return run;
}

ReferenceRuns::ReferenceRuns(const Gate& gate, const fs::path& folder, Recorder& recorder)
    : gate_(gate),
      recorder_(recorder),
      plain_{.command = {"sh", "-c", gate.reference.command},
             .folder = folder / "reference",
             .log = folder / "reference.log",
             .run = first_run(gate),
             .timeout = gate.reference.timeout} {
  if (!gate.reference.depends_on.empty())
    fingerprint_ = Fingerprint::take(gate, folder, recorder.launcher());
  try {
    reused_from_ = reuse_or_record(plain_, 0);
  } catch (const NoTrace&) {
    if (!plain_.run.learning_steps || !recorder.can_launch(1)) throw;
    recorder.launcher().print(
        "no training step was traced, so the job runs again with --forward-only");
    plain_.run.forward_only = plain_.overwrite = true;
    plain_.run.steps = {0, 1};
    plain_.run.learning_steps.reset();
    recorder.announce_job("recording " + plain_.folder.string());
    recorder.record(plain_);
    write_key(plain_);
  }
  // The reference has decided for all runs that follow.
  if (gate.sketching == Sketching::if_large) {
    plain_.run.sketching =
        traits_of(plain_.folder).has_sketches ? Sketching::always : Sketching::as_scripted;
  }
}

template <typename Work>
void ReferenceRuns::unless_failed_before(const fs::path& result, Work work) {
  if (failures_.contains(result)) throw Error(failures_.at(result));
  try {
    work();
  } catch (const Error& error) {
    failures_.emplace(result, error.problem());
    throw;
  }
}

const Recording& ReferenceRuns::altered(const Recording& from, const std::string& suffix,
                                        const std::function<void(Run&)>& alter) {
  Recording recording = from.follow_up(suffix);
  if (const auto found = altered_.find(recording.folder); found != altered_.end())
    return found->second;
  alter(recording.run);
  unless_failed_before(recording.folder, [&] { reuse_or_record(recording, 1); });
  return altered_.emplace(recording.folder, recording).first->second;
}

const Recording* ReferenceRuns::with_weights() const {
  if (traits_of(plain_.folder).has_whole_weights) return &plain_;
  for (const auto& [folder, recording] : altered_) {
    if (recording.run.keeps_weights) return &recording;
  }
  return nullptr;
}

bool ReferenceRuns::sketched_by_size() const {
  if (gate_.sketching != Sketching::if_large || plain_.run.sketching != Sketching::always)
    return false;
  const Trace trace(plain_.folder);
  return trace.open(trace.steps().front()).front().header().fact("asks_for_sketches").empty();
}

/// A key is the fingerprint, an empty line, and the run's id and the steps that were recorded.
fs::path ReferenceRuns::reuse(const Recording& recording) const {
  const std::string wanted = fingerprint_->text() + "\n";
  std::string why_not;
  for (const auto& [time, kept] : kept_recordings(gate_.folder, recording.folder.filename())) {
    std::string why;
    try {
      const std::string key = read_text(key_file(kept));
      if (key.starts_with(wanted)) {
        link_recording(kept, recording.folder, key.substr(wanted.size()));
        return kept;
      }
      why = fingerprint_->change_since(key);
    } catch (const std::runtime_error& error) {
      const std::string_view what = error.what();
      why = fmt::format("it is damaged ({})", what.substr(0, what.find('\n')));
      fs::remove_all(recording.folder);
    }
    if (why_not.empty()) why_not = fmt::format("not reusing {}: {}", kept.string(), why);
  }
  if (!why_not.empty()) recorder_.launcher().print(why_not);
  return {};
}

fs::path ReferenceRuns::reuse_or_record(Recording& recording, int jobs_after) {
  fs::path kept = fingerprint_ && gate_.reuse ? reuse(recording) : fs::path();
  if (kept.empty()) {
    recorder_.announce_job("recording " + recording.folder.string(), jobs_after);
    recorder_.record_finite_steps(recording);
  } else {
    recording.run = read_run(recording.folder).value();
    recorder_.launcher().print(
        fmt::format("reusing {}: its command, files and libraries are unchanged", kept.string()));
  }
  write_key(recording);
  return kept;
}

void ReferenceRuns::write_key(const Recording& recording) {
  if (!fingerprint_) return;
  auto why = fingerprint_->why_stale(gate_, recording.folder);
  if (last_step(recording.folder) + 1 < recording.run.steps.end)
    why = "it ended before the last of `steps`";
  if (why) {
    recorder_.launcher().print("the reference is not kept: " + *why);
    fs::remove(key_file(recording.folder));
    fingerprint_.reset();
    return;
  }
  write_text(key_file(recording.folder),
             fmt::format("{}\n{}{}", fingerprint_->text(), run_line(recording.folder),
                         step_list(recording.folder)));
}

int ReferenceRuns::calibration_jobs(const Recording& recording, DType candidate_dtype, Mode mode) {
  return fs::exists(stored_calibration(recording.folder, candidate_dtype, mode))
             ? 0
             : Calibration::runs_for(mode);
}

void ReferenceRuns::calibrate(const Recording& recording, DType candidate_dtype, Mode mode) {
  const fs::path stored = stored_calibration(recording.folder, candidate_dtype, mode);
  const fs::path active = active_calibration(recording.folder, mode);
  if (fs::exists(stored)) {
    write_text(active, read_text(stored));
    return;
  }
  unless_failed_before(stored, [&] { recorder_.calibrate(recording, candidate_dtype, mode); });
  write_key(recording);
  fs::create_directory(stored.parent_path());
  write_text(stored, read_text(active));
}

void ReferenceRuns::deactivate_calibration(const Recording& recording) {
  for (const auto mode : {Mode::plain, Mode::isolated})
    fs::remove(active_calibration(recording.folder, mode));
}

}  // namespace ttrace
