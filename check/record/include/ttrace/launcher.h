#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "ttrace/quantities.h"

namespace ttrace {

struct Job {
  std::vector<std::string> arguments;
  std::optional<std::filesystem::path> trace;  ///< The job's TTRACE_DIR, with its `run.json`.
  std::optional<std::filesystem::path> log;    ///< Without it, the job shares our terminal.
  Duration timeout = kNoLimit;
};

struct JobResult {
  std::optional<std::string> failure;  ///< Completes "the job ...", as "exited with status 1".
  bool timed_out = false;
  bool left_processes = false;        ///< Some outlived the command, and had to be killed.
  std::vector<std::string> evidence;  ///< See `log_evidence`.
};

/// How jobs run and where progress goes: check/ itself starts no process and prints nothing.
/// It is called from one thread. Any exception other than `Error` ends the whole check.
class Launcher {
 public:
  virtual ~Launcher() = default;

  /// Returns once all of the job's ranks have ended. Throws `Error` if it cannot start.
  [[nodiscard]] virtual JobResult run(const Job& job) = 0;
  /// What is going on until the next call, such as "comparing".
  virtual void set_status(const std::string& /*text*/) {}
  /// A line that should stay on the screen.
  virtual void print(const std::string& /*text*/) {}
};

/// The log's last lines that are not blank, as a terminal would show them but without colours.
[[nodiscard]] std::vector<std::string> last_lines(const std::filesystem::path& log);

/// The end of a job's log, for an error. torchrun's own messages often fill it, so the first Python
/// exception is added if it is not there.
[[nodiscard]] std::vector<std::string> log_evidence(const std::filesystem::path& log);

}  // namespace ttrace
