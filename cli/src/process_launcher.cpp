#include "process_launcher.h"

#include <fmt/format.h>
#include <sys/wait.h>

#include <cstring>

#include "process_supervisor.h"
#include "ttrace/error.h"
#include "ttrace/shell.h"

namespace ttrace {
namespace {

constexpr timespec kTick = {0, 200'000'000};

/// Defers the signals that would end this program, so that the job can be ended first.
class DeferredSignals {
 public:
  DeferredSignals() {
    sigemptyset(&blocked_);
    sigaddset(&blocked_, SIGCHLD);
    for (const int number : {SIGINT, SIGTERM, SIGHUP}) {
      struct sigaction current{};
      sigaction(number, nullptr, &current);
      if (current.sa_handler != SIG_IGN) sigaddset(&blocked_, number);  // Respects nohup.
    }
    std::ignore = std::signal(SIGCHLD, SIG_DFL);
    pthread_sigmask(SIG_BLOCK, &blocked_, &before_);
  }
  DeferredSignals(const DeferredSignals&) = delete;
  DeferredSignals& operator=(const DeferredSignals&) = delete;
  ~DeferredSignals() {
    pthread_sigmask(SIG_SETMASK, &before_, nullptr);
    if (received_ != 0) std::ignore = std::raise(received_);
  }

  [[nodiscard]] const sigset_t& before() const { return before_; }

  /// Waits for a tick, a child or a signal. A job on our terminal is the user's own run, so
  /// the first signal is only passed on: the job may want to save a checkpoint.
  void wait(const Job& job, const ProcessSupervisor& supervisor, Launcher& launcher) {
    siginfo_t info{};
    if (sigtimedwait(&blocked_, &info, &kTick) <= 0 || info.si_signo == SIGCHLD) return;
    if (job.log || received_ != 0) {
      supervisor.stop();
      launcher.print("interrupted; ending the job");
    } else {
      // A terminal's Ctrl-C has reached the job already.
      supervisor.interrupt(info.si_code == SI_KERNEL ? 0 : info.si_signo);
    }
    received_ = info.si_signo;
  }

 private:
  sigset_t blocked_{};
  sigset_t before_{};
  int received_ = 0;
};

std::optional<std::string> describe_status(int status) {
  if (WIFSIGNALED(status)) {
    const char* name = strsignal(WTERMSIG(status));  // NOLINT(concurrency-mt-unsafe): one thread
    return fmt::format("was killed by signal {} ({})", WTERMSIG(status), name);
  }
  if (WEXITSTATUS(status) != 0) return fmt::format("exited with status {}", WEXITSTATUS(status));
  return std::nullopt;
}

std::vector<std::string> evidence_of(const Job& job) {
  return job.log ? log_evidence(*job.log) : std::vector<std::string>();
}

}  // namespace

JobResult ProcessLauncher::run(const Job& job) {
  if (!job.log) status_.clear();
  DeferredSignals signals;
  ProcessSupervisor supervisor(job, signals.before());
  const auto start = std::chrono::steady_clock::now();
  JobResult result;
  std::optional<ProcessSupervisor::Outcome> outcome;
  while (!(outcome = supervisor.poll())) {
    const Duration elapsed = std::chrono::steady_clock::now() - start;
    if (!result.timed_out && elapsed >= job.timeout) {
      result = {.failure = "did not finish within " + format_duration(job.timeout),
                .timed_out = true,
                .evidence = evidence_of(job)};
      supervisor.stop();
    }
    if (job.log) {
      const auto last = last_lines(*job.log);
      status_.update(std::chrono::floor<std::chrono::seconds>(elapsed),
                     last.empty() ? "" : last.back());
    }
    signals.wait(job, supervisor, *this);
  }
  status_.clear();
  if (outcome->survivors > 0)
    print(
        fmt::format("{} of the job's processes did not end, even on SIGKILL", outcome->survivors));
  if (outcome->spawn_error != 0) {
    throw Error(fmt::format("cannot start '{}'", job.arguments.front()),
                {std::generic_category().message(outcome->spawn_error)},
                "check the command, and that its environment is active");
  }
  if (result.timed_out) return result;
  return {describe_status(outcome->status), false, outcome->left_processes, evidence_of(job)};
}

void ProcessLauncher::print(const std::string& text) {
  status_.clear();
  print_message(text);
}

void ProcessLauncher::build_capture() {
  const std::string python = environment_variable("TTRACE_PYTHON");
  // With the empty entry off the path, no file in the caller's folder can shadow a module.
  const char* script =
      "import sys; sys.path[:] = filter(None, sys.path); import ttrace._build as b; b.main()";
  if (!python.empty() && run({.arguments = {python, "-c", script}}).failure)
    throw Error("cannot build the capture code for this torch", {}, "see the message above");
}

}  // namespace ttrace
