#include "record.h"

#include <fmt/format.h>

#include <algorithm>

#include "console.h"
#include "folder_claim.h"
#include "ttrace/compare.h"
#include "ttrace/shortfall.h"
#include "ttrace/trace.h"

namespace ttrace {
namespace {

namespace fs = std::filesystem;

/// A shared file system may show another node's files late.
constexpr std::chrono::seconds kFileWait{10};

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
  const FolderClaim claim(recording.folder, recording.overwrite);
  if (recording.weights_from)
    plan_weights(*recording.weights_from, recording.rules, recording.folder / kPlanFile);
  write_run(recording.folder, run);
  const JobResult result = run_job(
      {recording.command, recording.folder, recording.log, std::min(recording.timeout, left)});
  if (recording.weights_from) fs::remove(recording.folder / kPlanFile);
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

}  // namespace ttrace
