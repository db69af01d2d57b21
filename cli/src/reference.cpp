#include "reference.h"

#include <fmt/format.h>

#include "console.h"
#include "follow_up.h"
#include "ttrace/trace.h"

namespace ttrace {
namespace {

namespace fs = std::filesystem;

/// The subfolder of a recording that holds its calibration for each format.
constexpr std::string_view kCalibrations = "calibrations";

fs::path key_of(const fs::path& recording) { return recording.string() + ".key"; }

std::string run_line(const fs::path& recording) {
  return fmt::format("run {}\n", read_run(recording).value_or(Run()).id);
}

std::string step_list(const fs::path& recording) {
  return fmt::format("step {}\n", fmt::join(Trace(recording).steps(), ", "));
}

fs::path active_calibration(const fs::path& recording, Calibration::Mode mode) {
  return recording /
         (mode == Calibration::Mode::plain ? kCalibrationFile : kIsolatedCalibrationFile);
}

fs::path stored_calibration(const fs::path& recording, DType other, Calibration::Mode mode) {
  return recording / kCalibrations /
         fmt::format("{}{}.json", to_string(coarser(traits_of(recording).format, other)),
                     mode == Calibration::Mode::plain ? "" : "-isolated");
}

/// The recordings of this name that earlier checks kept, newest first.
std::vector<fs::path> kept_recordings(const fs::path& runs, const fs::path& name) {
  std::multimap<fs::file_time_type, fs::path, std::greater<>> by_age;
  for (const auto& check : fs::directory_iterator(runs)) {
    std::error_code error;
    const auto time = fs::last_write_time(key_of(check.path() / name), error);
    if (!error) by_age.emplace(time, check.path() / name);
  }
  std::vector<fs::path> folders;
  for (const auto& [time, folder] : by_age) folders.push_back(folder);
  return folders;
}

/// No file of a trace is ever changed in place, so two checks can share one, and either's folder
/// can be deleted.
void share_file(const fs::path& from, const fs::path& to) {
  std::error_code error;
  fs::create_hard_link(from, to, error);
  if (error) fs::copy_file(from, to);
}

/// Throws if the kept recording is not whole, or not the one that its key was written for.
void adopt(const fs::path& kept, const fs::path& folder, const std::string& contents) {
  fs::create_directories(folder / kCalibrations);
  for (const auto& entry : fs::directory_iterator(kept)) {
    const std::string name = entry.path().filename().string();
    if (name == kRunFile || (is_trace_file(name) && name.starts_with("step")))
      share_file(entry.path(), folder / name);
  }
  if (!contents.starts_with(run_line(folder)))
    throw Error("it no longer holds the run that was kept", {}, "");
  std::error_code ignored;
  for (const auto& entry : fs::directory_iterator(kept / kCalibrations, ignored)) {
    if (entry.path().extension() != ".json") continue;
    const auto mode = entry.path().stem().string().ends_with("-isolated")
                          ? Calibration::Mode::isolated
                          : Calibration::Mode::plain;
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

}  // namespace

ReferenceRuns::ReferenceRuns(const Gate& gate, const fs::path& folder, Budget& budget)
    : gate_(gate),
      plain_{.command = {"sh", "-c", gate.reference.command},
             .folder = folder / "reference",
             .log = folder / "reference.log",
             .run = {.steps = gate.steps, .stops = true},
             .timeout = gate.reference.timeout,
             .budget = &budget} {
  if (!gate.reference.depends_on.empty()) fingerprint_ = Fingerprint::take(gate, folder);
  reused_from_ = provide(plain_);
}

template <typename Work>
void ReferenceRuns::attempt(const fs::path& result, Work work) {
  if (failures_.contains(result)) throw Error(failures_.at(result));
  try {
    work();
  } catch (const Error& error) {
    failures_.emplace(result, error.problem());
    throw;
  }
}

const Recording& ReferenceRuns::without_dropout() {
  if (!without_dropout_) {
    Recording recording = sequel(plain_, "no-dropout");
    recording.run.without_dropout = true;
    attempt(recording.folder, [&] { provide(recording); });
    without_dropout_ = std::move(recording);
  }
  return *without_dropout_;
}

/// A key is the fingerprint, an empty line, and the run's id and the steps that were recorded.
fs::path ReferenceRuns::reuse(const Recording& recording) const {
  const std::string wanted = fingerprint_->text() + "\n";
  std::string why_not;
  for (const fs::path& kept : kept_recordings(gate_.folder, recording.folder.filename())) {
    std::string why;
    try {
      const std::string key = read_text(key_of(kept));
      if (key.starts_with(wanted)) {
        adopt(kept, recording.folder, key.substr(wanted.size()));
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
  if (!why_not.empty()) say(why_not);
  return {};
}

fs::path ReferenceRuns::provide(const Recording& recording) {
  fs::path kept = fingerprint_ && gate_.reuse ? reuse(recording) : fs::path();
  if (kept.empty()) {
    set_activity("recording " + recording.folder.string());
    record(recording);
  } else {
    say(fmt::format("reusing {}: its command, files and libraries are unchanged", kept.string()));
  }
  keep(recording);
  return kept;
}

void ReferenceRuns::keep(const Recording& recording) {
  if (!fingerprint_) return;
  auto why = fingerprint_->contradiction(gate_, recording.folder);
  if (last_step(recording.folder) + 1 < recording.run.steps.end)
    why = "it ended before the last of `steps`";
  if (why) {
    say("the reference is not kept: " + *why);
    fs::remove(key_of(recording.folder));
    fingerprint_.reset();
    return;
  }
  write_text(key_of(recording.folder),
             fmt::format("{}\n{}{}", fingerprint_->text(), run_line(recording.folder),
                         step_list(recording.folder)));
}

int ReferenceRuns::cost(const Recording& recording, DType other, Calibration::Mode mode) {
  return fs::exists(stored_calibration(recording.folder, other, mode))
             ? 0
             : Calibration::runs_for(mode);
}

void ReferenceRuns::calibrate(const Recording& recording, DType other, Calibration::Mode mode) {
  const fs::path stored = stored_calibration(recording.folder, other, mode);
  const fs::path active = active_calibration(recording.folder, mode);
  if (fs::exists(stored)) {
    write_text(active, read_text(stored));
    return;
  }
  attempt(stored, [&] { calibrate_recording(recording, other, mode); });
  keep(recording);
  fs::create_directory(stored.parent_path());
  write_text(stored, read_text(active));
}

void ReferenceRuns::put_calibration_away(const Recording& recording) {
  for (const auto mode : {Calibration::Mode::plain, Calibration::Mode::isolated})
    fs::remove(active_calibration(recording.folder, mode));
}

}  // namespace ttrace
