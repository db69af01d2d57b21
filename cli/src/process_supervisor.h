#pragma once

#include <sys/types.h>

#include <csignal>

#include "ttrace/launcher.h"

namespace ttrace {

/// A process between this program and a job. Whatever the job starts stays its descendant, also
/// after a `setsid` or the death of a parent, so it can end them all. It does so even if this
/// program is killed.
class ProcessSupervisor {
 public:
  struct Outcome {
    int spawn_error = 0;  ///< An `errno`.
    int status = 0;       ///< The command's, as from `waitpid`.
    bool left_processes = false;
    int survivors = 0;  ///< Processes that not even SIGKILL ended.
  };

  /// Starts the job with the signal mask `mask`. Throws `Error`.
  ProcessSupervisor(const Job& job, const sigset_t& mask);
  ProcessSupervisor(const ProcessSupervisor&) = delete;
  ProcessSupervisor& operator=(const ProcessSupervisor&) = delete;
  ~ProcessSupervisor();

  /// Sends all processes SIGTERM, and SIGKILL after a grace period or a second call.
  void stop() const;
  /// Passes a signal on to the command's own process. With 0, only notes that the job was
  /// interrupted.
  void interrupt(int signal) const;
  /// Nothing while the job runs. SIGCHLD announces its end.
  [[nodiscard]] std::optional<Outcome> poll();

 private:
  pid_t process_ = -1;
  int pipe_ = -1;
};

}  // namespace ttrace
