#include "record.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

#include "console.h"
#include "ttrace/compare.h"
#include "ttrace/shortfall.h"
#include "ttrace/trace.h"

namespace ttrace {
namespace {

namespace fs = std::filesystem;

constexpr int kMostRounds = 3;
/// A shared file system may show another node's files late.
constexpr std::chrono::seconds kFileWait{10};

/// Creates a folder and keeps other recordings out of it. Before a job's first step, its folder
/// looks like that of one which failed. Not every file system can lock, least of all between nodes.
class FolderLock {
 public:
  explicit FolderLock(const fs::path& folder) {
    std::error_code error;
    fs::create_directories(folder, error);
    if (error) {
      throw Error(fmt::format("cannot create the folder {}", folder.string()), {error.message()},
                  "choose another one");
    }
    descriptor_ = ::open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (::flock(descriptor_, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK) return;
    ::close(descriptor_);
    throw Error(fmt::format("another job is being recorded into {}", folder.string()), {},
                "give each job a folder of its own");
  }
  FolderLock(const FolderLock&) = delete;
  FolderLock& operator=(const FolderLock&) = delete;
  ~FolderLock() {
    if (descriptor_ < 0) return;
    ::flock(descriptor_, LOCK_UN);  // The job's keeper shares the descriptor, and may outlive it.
    ::close(descriptor_);
  }

 private:
  int descriptor_ = -1;
};

/// Removes only what ttrace wrote, and only if asked to.
void claim_folder(const fs::path& folder, bool overwrite) {
  std::vector<fs::path> ours;
  bool has_steps = false;
  for (const auto& entry : fs::directory_iterator(folder)) {
    const std::string name = entry.path().filename().string();
    if (!is_trace_file(name)) continue;
    ours.push_back(entry.path());
    has_steps = has_steps || name.starts_with("step");
  }
  if (has_steps && !overwrite) {
    throw Error(fmt::format("{} already holds a trace", folder.string()), {},
                "record into a new folder, or pass --overwrite");
  }
  // Reading run.json throws if it is someone else's.
  if (!overwrite && !read_run(folder) && !ours.empty()) {
    throw Error(fmt::format("{} is in the way, and belongs to no trace", ours.front().string()), {},
                "record into a new folder");
  }
  for (const fs::path& path : ours) fs::remove(path);
}

void check_result(const Recording& recording, const JobResult& result, bool had_its_time) {
  const auto job_error = [&](const std::string& what, std::string help) {
    std::vector<std::string> evidence = {"command: " + quote(recording.command)};
    std::ranges::copy(result.evidence, std::back_inserter(evidence));
    return Error("the job " + what, std::move(evidence), std::move(help));
  };
  if (result.timed_out && !had_its_time) {
    throw job_error(fmt::format("was still running when the check's total time of {} ran out",
                                duration_text(recording.budget->total())),
                    "raise total-timeout, or check fewer candidates");
  }
  if (result.failure) {
    throw job_error(*result.failure,
                    result.timed_out
                        ? "if it is only slow, raise the timeout; if it hangs, look for a "
                          "collective that not all ranks reach"
                        : "see its output, and check that it runs without ttrace");
  }
  const auto is_step = [](const fs::directory_entry& entry) {
    const std::string name = entry.path().filename().string();
    return is_trace_file(name) && name.starts_with("step");
  };
  if (std::ranges::any_of(fs::directory_iterator(recording.folder), is_step)) return;
  if (result.left_processes) {
    throw job_error("wrote no trace, and returned while its processes were running",
                    "use a command that waits for its ranks: end it with `wait` after `&`");
  }
  throw job_error(
      "wrote no trace",
      fmt::format(
          "let the script reach step {}, with TTRACE_DIR set and its folder shared on every "
          "node; if it steps no torch optimizer, put `with ttrace.trace(model, optimizer):` "
          "around the training step, without path= or against=",
          recording.run.steps.begin));
}

void check_whole(const Recording& recording) {
  for (const int step : Trace(recording.folder).steps()) {
    const fs::path first = step_path(recording.folder, step, 0);
    if (fs::exists(first))
      wait_for_ranks(recording.folder, step, TraceFile(first).header().world_size, kFileWait);
    std::ignore = Trace(recording.folder).open(step);
  }
}

/// Holds a plan's substitutes for as long as runs need them.
class PlannedSubstitutes {
 public:
  PlannedSubstitutes(const Recording& recording, const fs::path& reference, const fs::path& earlier)
      : folder_(recording.folder / kSubstitutesFolder) {
    remove();
    plan_substitutes(reference, earlier, recording.rules, recording.run.substitution, folder_);
  }
  PlannedSubstitutes(const PlannedSubstitutes&) = delete;
  PlannedSubstitutes& operator=(const PlannedSubstitutes&) = delete;
  ~PlannedSubstitutes() { remove(); }

 private:
  void remove() const {
    std::error_code ignored;
    for (const auto& entry : fs::directory_iterator(folder_, ignored)) {
      if (is_trace_file(entry.path().filename().string())) fs::remove(entry.path(), ignored);
    }
    fs::remove(folder_, ignored);
  }

  fs::path folder_;
};

}  // namespace

void prepare_capture() {
  const std::string python = environment_variable("TTRACE_PYTHON");
  if (python.empty()) return;
  // With the empty entry off the path, no file in the caller's folder can shadow a module.
  if (run_job({.arguments = {python, "-c",
                             "import sys; sys.path[:] = filter(None, sys.path); import "
                             "ttrace._build as b; b.main()"}})
          .failure) {
    throw Error("cannot build the capture code for this torch", {}, "see the message above");
  }
}

void record(const Recording& recording) {
  Run run = recording.run;
  run.id = new_run_id();
  run.command = quote(recording.command);
  if (recording.weights_from) {
    // An altered run must reach its last traced step, or it would go on and save its weights.
    run.steps.end = std::min(run.steps.end, last_step(*recording.weights_from) + 1);
    run.weights_from = fs::absolute(*recording.weights_from).string();
    if (std::error_code ignored;
        fs::equivalent(*recording.weights_from, recording.folder, ignored) ||
        run.steps.end <= run.steps.begin) {
      throw Error("--weights-from needs another trace, and one that has the steps to record", {},
                  "name the reference's folder");
    }
  }
  const Duration left = recording.budget != nullptr ? recording.budget->spend() : kNoLimit;
  const FolderLock lock(recording.folder);
  claim_folder(recording.folder, recording.overwrite);
  if (recording.weights_from)
    plan_weights(*recording.weights_from, recording.rules, recording.folder / kPlanFile);
  write_run(recording.folder, run);
  const JobResult result = run_job(
      {recording.command, recording.folder, recording.log, std::min(recording.timeout, left)});
  fs::remove(recording.folder / kPlanFile);
  if (auto problem = marked_incomplete(recording.folder); problem && !result.failure)
    throw Error(std::move(*problem));
  check_result(recording, result, recording.timeout <= left);
  try {
    check_whole(recording);
  } catch (const Error& error) {
    Problem problem = error.problem();
    std::ranges::copy(result.evidence, std::back_inserter(problem.evidence));
    throw Error(std::move(problem));
  }
}

Recording sequel(const Recording& recording, const std::string& suffix) {
  Recording next = recording;
  next.folder += "-" + suffix;
  next.log = next.folder.string() + ".log";
  next.run.steps.end = last_step(recording.folder) + 1;
  return next;
}

int last_step(const fs::path& trace) { return Trace(trace).steps().back(); }

Report record_with_substitutes(Recording recording, const fs::path& reference, fs::path earlier,
                               Substitution what, const CompareOptions& options) {
  recording.run.substitution = what;
  recording.run.steps.end = std::min(recording.run.steps.end, last_step(earlier) + 1);
  for (int round = 1;; ++round) {
    {
      const PlannedSubstitutes planned(recording, reference, earlier);
      record(recording);
    }
    Report report = compare(reference, recording.folder, options);
    const bool incomplete =
        report.remedy == Remedy::isolate_again || report.remedy == Remedy::replay_choices;
    if (!incomplete || round == kMostRounds) return report;
    earlier = recording.folder;
    recording.overwrite = true;
  }
}

void calibrate_recording(const Recording& recording, std::optional<DType> other,
                         Calibration::Mode mode) {
  const Traits own = traits_of(recording.folder);
  const bool isolated = mode == Calibration::Mode::isolated;
  Calibration calibration(coarser(own.format, other.value_or(own.format)), mode);
  Recording again = recording;
  again.folder = recording.folder / "jittered";
  again.log =
      recording.log.value_or(recording.folder / "calibration").replace_extension(".jittered.log");
  again.run.steps.end = last_step(recording.folder) + 1;
  again.run.ops.clear();
  again.overwrite = true;
  again.rules = {};
  {
    // A tie that jitter decides the other way would pass for noise.
    std::optional<PlannedSubstitutes> planned;
    if (isolated || own.has_choices) {
      again.run.substitution = isolated ? Substitution::activations : Substitution::choices;
      planned.emplace(again, recording.folder, recording.folder);
    }
    const int runs = Calibration::runs_for(mode);
    for (int run = 0; run < runs; ++run) {
      set_activity(fmt::format("calibrating{}, run {} of {}", isolated ? " for isolation" : "",
                               run + 1, runs));
      again.run.jitter = {static_cast<std::uint64_t>(run) + 1, calibration.format()};
      record(again);
      calibrate(calibration, recording.folder, again.folder);
    }
  }
  calibration.save(recording.folder);
  claim_folder(again.folder, true);
  std::error_code ignored;
  fs::remove(again.folder, ignored);
  fs::remove(*again.log, ignored);
}

}  // namespace ttrace
