#include "ttrace/recorder.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "trace_folder.h"
#include "ttrace/missing_steps.h"
#include "ttrace/shell.h"
#include "ttrace/trace.h"

namespace ttrace {
namespace {

namespace fs = std::filesystem;

/// A shared file system may show another node's files late.
constexpr std::chrono::seconds kFileWait{10};

/// `total_timeout` is set if the check's time limit, not the job's own, was the one in force.
void expect_success(const Recording& recording, const JobResult& result,
                    std::optional<Duration> total_timeout) {
  const auto job_error = [&](const std::string& what, std::string help) {
    std::vector<std::string> evidence = {"command: " + shell_join(recording.command)};
    std::ranges::copy(result.evidence, std::back_inserter(evidence));
    return Error("the job " + what, std::move(evidence), std::move(help));
  };
  if (result.timed_out && total_timeout) {
    throw job_error(fmt::format("was still running when the check's total time of {} ran out",
                                format_duration(*total_timeout)),
                    "raise total-timeout, or check fewer candidates");
  }
  if (result.failure) {
    throw job_error(*result.failure,
                    result.timed_out
                        ? "if it is only slow, raise the timeout; if it hangs, look for a "
                          "collective that not all ranks reach"
                        : "see its output, and check that it runs without ttrace");
  }
  if (has_steps(recording.folder)) return;
  if (result.left_processes) {
    throw job_error("wrote no trace, and returned while its processes were running",
                    "use a command that waits for its ranks: end it with `wait` after `&`");
  }
  throw NoTrace(job_error(
      "wrote no trace",
      fmt::format(
          "let the script reach step {}, with TTRACE_DIR set and its folder shared on every "
          "node; if it trains nothing, pass --forward-only; if it steps no torch optimizer, put "
          "`with ttrace.trace(model, optimizer):` "
          "around the training step, without path= or against=; a script that has that call "
          "must reach it",
          recording.run.steps.begin)));
}

void expect_whole_trace(const Recording& recording) {
  for (const int step : Trace(recording.folder).steps()) {
    const fs::path first = step_path(recording.folder, step, 0);
    if (fs::exists(first))
      wait_for_ranks(recording.folder, step, TraceFile(first).header().world_size, kFileWait);
    std::ignore = Trace(recording.folder).open(step);
  }
}

}  // namespace

Duration Recorder::admit_job() {
  if (!can_launch(1)) {
    throw Error(
        fmt::format("the check needs more jobs than max-jobs allows, which is {}", max_jobs_),
        {fmt::format("{} ran, one more is due, and {} are set aside for candidates", launched_,
                     reserved_)},
        "raise max-jobs, or check fewer candidates");
  }
  const Duration left = total_timeout_ - (std::chrono::steady_clock::now() - start_);
  if (left <= Duration::zero()) {
    throw Error(
        fmt::format("the check's total time of {} is used up", format_duration(total_timeout_)), {},
        "raise total-timeout, or check fewer candidates");
  }
  ++launched_;
  return left;
}

void Recorder::announce_job(const std::string& text, int jobs_after) {
  set_status(fmt::format("{} (job {} of at least {})", text, launched_ + 1,
                         launched_ + 1 + jobs_after + reserved_));
}

void Recorder::record(const Recording& recording) {
  Run run = recording.run;
  run.id = new_run_id();
  run.command = shell_join(recording.command);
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
  const Duration left = admit_job();
  const Cleanup unlock = lock_folder(recording.folder);
  clear_folder(recording.folder, recording.overwrite);
  if (recording.weights_from)
    plan_weights(*recording.weights_from, recording.rules, recording.folder / kPlanFile);
  write_run(recording.folder, run);
  const JobResult result = launcher_.run(
      {recording.command, recording.folder, recording.log, std::min(recording.timeout, left)});
  if (recording.weights_from) fs::remove(recording.folder / kPlanFile);
  if (auto problem = incomplete_marker_problem(recording.folder); problem && !result.failure)
    throw Error(std::move(*problem));
  expect_success(recording, result,
                 left < recording.timeout ? std::optional(total_timeout_) : std::nullopt);
  try {
    expect_whole_trace(recording);
  } catch (const Error& error) {
    Problem problem = error.problem();
    std::ranges::copy(result.evidence, std::back_inserter(problem.evidence));
    throw Error(std::move(problem));
  }
  if (const auto wanted = std::exchange(run.learning_steps, std::nullopt)) {
    run.steps.end = std::max(last_step(recording.folder) + 1, run.steps.begin + *wanted);
    write_run(recording.folder, run);
  }
}

void Recorder::record_finite_steps(Recording& recording) {
  constexpr double kScaleStep = 16;
  record(recording);
  while (overflows(recording.folder) && can_launch(1)) {
    const double scale = traits_of(recording.folder).loss_scale.value_or(1) / kScaleStep;
    if (scale < 1 || scale >= recording.run.max_loss_scale.value_or(INFINITY)) break;
    announce_job(fmt::format("FP16 overflows; recording {} with a loss scale of {:g}",
                             recording.folder.string(), scale));
    recording.run.max_loss_scale = scale;
    Recording again = recording;
    again.overwrite = true;
    record(again);
  }
  recording.run.steps = read_run(recording.folder).value().steps;
  recording.run.learning_steps.reset();
}

Recording Recording::follow_up(const std::string& suffix) const {
  Recording next = *this;
  next.folder += "-" + suffix;
  next.log = next.folder.string() + ".log";
  next.run.steps.end = last_step(folder) + 1;
  return next;
}

int last_step(const fs::path& trace) { return Trace(trace).steps().back(); }

}  // namespace ttrace
