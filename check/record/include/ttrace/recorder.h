#pragma once

#include <climits>

#include "ttrace/compare.h"
#include "ttrace/launcher.h"

namespace ttrace {

/// One traced run of a command.
struct Recording {
  std::vector<std::string> command;
  std::filesystem::path folder;
  std::optional<std::filesystem::path> log;
  Run run;  ///< `Recorder` fills in its id, its command and `weights_from`.
  std::optional<std::filesystem::path> weights_from;
  Rules rules;
  bool overwrite = false;
  Duration timeout = kNoLimit;

  /// The same command into "<folder>-<suffix>", up to the last step that this run recorded.
  [[nodiscard]] Recording follow_up(const std::string& suffix) const;
};

/// A job has ended well, but without a traced step.
struct NoTrace : Error {
  explicit NoTrace(const Error& error) : Error(error.problem()) {}
};

[[nodiscard]] int last_step(const std::filesystem::path& trace);

/// Runs recordings through a launcher, within limits on their number and their total time.
/// Every method that launches throws `Error` unless each job leaves a whole trace.
class Recorder {
 public:
  explicit Recorder(Launcher& launcher, int max_jobs = INT_MAX, Duration total_timeout = kNoLimit)
      : launcher_(launcher), max_jobs_(max_jobs), total_timeout_(total_timeout) {}

  void record(const Recording& recording);

  /// Records, and does so again with a lower loss scale while the gradients overflow. It leaves
  /// the steps and the loss scale that it settled on in `recording`, for the runs that follow.
  void record_finite_steps(Recording& recording);

  /// Records with the reference's top-k choices or activations substituted, and compares.
  /// `earlier` is a trace of the same command, which shows how to shard them; it may be the
  /// recording's own folder. A fault hides the layouts after it, so this takes up to three runs.
  Report record_with_substitutes(Recording recording, const std::filesystem::path& reference,
                                 std::filesystem::path earlier, Substitution what,
                                 const CompareOptions& options);

  /// Reruns a finished recording with jitter, and stores the calibration in its folder.
  void calibrate(const Recording& recording, std::optional<DType> candidate_dtype,
                 Calibration::Mode mode);

  /// Sets jobs aside for the candidates that have not run yet.
  void reserve_jobs(int jobs) { reserved_ = jobs; }
  [[nodiscard]] bool can_launch(int jobs) const {
    return jobs <= max_jobs_ - launched_ - reserved_;
  }
  [[nodiscard]] int jobs_launched() const { return launched_; }

  [[nodiscard]] Launcher& launcher() const { return launcher_; }
  /// The prefix goes in front of each later status, as in "[2/3] tp2: ".
  void set_status_prefix(std::string prefix) { status_prefix_ = std::move(prefix); }
  void set_status(const std::string& text) { launcher_.set_status(status_prefix_ + text); }
  /// A status for the next job, with its number and how many are known to follow.
  void announce_job(const std::string& text, int jobs_after = 0);
  /// A line that stays on the screen.
  void print(const std::string& text) { launcher_.print(status_prefix_ + text); }

 private:
  /// Counts a job and returns the time that is left. Throws `Error` if it may not start.
  Duration admit_job();

  Launcher& launcher_;
  int max_jobs_;
  Duration total_timeout_;
  int launched_ = 0;
  int reserved_ = 0;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  std::string status_prefix_;
};

}  // namespace ttrace
