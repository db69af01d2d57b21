#include "process_supervisor.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <fstream>
#include <map>
#include <sstream>

#include "ttrace/error.h"

namespace ttrace {
namespace {

using namespace std::chrono_literals;

constexpr int kStopSignal = SIGUSR1;
constexpr int kInterruptSignal = SIGUSR2;
/// For helpers, such as Python's resource tracker, to notice that their parent has ended.
constexpr auto kLinger = 2s;
/// For `srun` and `mpirun` to take down their ranks on other nodes.
constexpr auto kGrace = 5s;
/// A process that is stuck in a driver does not die.
constexpr int kKillRounds = 300;
constexpr auto kKillRound = 100ms;

/// A logged job gets a process group of its own, out of the terminal's reach. One that shares the
/// terminal must stay in ours to read from it. Returns the process, or a negated `errno`.
pid_t spawn(Job job, const sigset_t& mask) {
  posix_spawn_file_actions_t actions;
  posix_spawnattr_t attributes;
  posix_spawn_file_actions_init(&actions);
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setsigmask(&attributes, &mask);
  posix_spawnattr_setflags(&attributes,
                           POSIX_SPAWN_SETSIGMASK | (job.log ? POSIX_SPAWN_SETPGROUP : 0));
  if (job.log) {
    posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
    posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, job.log->c_str(),
                                     O_WRONLY | O_CREAT | O_TRUNC, 0666);
    posix_spawn_file_actions_adddup2(&actions, STDOUT_FILENO, STDERR_FILENO);
  }
  // This is the supervisor's process, so the program's own environment does not change.
  unsetenv("TTRACE_PYTHON");
  unsetenv("TTRACE_DIR");
  // The closing "/." tells a rank that must find a run.json there, on whatever node it is.
  if (job.trace) setenv("TTRACE_DIR", (std::filesystem::absolute(*job.trace) / ".").c_str(), 1);
  std::vector<char*> argv;
  for (std::string& argument : job.arguments) argv.push_back(argument.data());
  argv.push_back(nullptr);
  pid_t child = 0;
  const int error = posix_spawnp(&child, argv[0], &actions, &attributes, argv.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  posix_spawnattr_destroy(&attributes);
  return error == 0 ? child : -error;
}

/// Parents before their children.
std::vector<pid_t> descendants() {
  std::multimap<pid_t, pid_t> children;
  std::error_code error;
  for (std::filesystem::directory_iterator entry("/proc", error), end; !error && entry != end;
       entry.increment(error)) {
    pid_t process = 0;
    if (!(std::istringstream(entry->path().filename().string()) >> process)) continue;
    // "pid (name) state parent ...", where the name may hold anything.
    std::ostringstream stat;
    stat << std::ifstream(entry->path() / "stat").rdbuf();
    std::istringstream rest(stat.str().substr(stat.str().rfind(')') + 1));
    char state = 0;
    if (pid_t parent = 0; rest >> state >> parent) children.emplace(parent, process);
  }
  std::vector<pid_t> found = {getpid()};
  for (std::size_t i = 0; i < found.size(); ++i) {
    while (const auto child = children.extract(found[i])) found.push_back(child.mapped());
  }
  found.erase(found.begin());
  return found;
}

/// The main loop of the supervisor's process, which has every signal blocked.
class SupervisorLoop {
 public:
  ProcessSupervisor::Outcome run(const Job& job, const sigset_t& mask) {
    command_ = spawn(job, mask);
    if (command_ < 0) return {.spawn_error = -command_};
    while (reap() && command_ > 0 && stops_ == 0) wait_for_signal(1h);
    if (!job.log && stops_ == 0 && !interrupted_ && outcome_.status == 0) return outcome_;
    outcome_.left_processes = stops_ == 0 && !wait_for_all(kLinger, 1);
    if (!reap()) return outcome_;
    for (const pid_t process : descendants()) {
      kill(process, SIGTERM);
      kill(process, SIGCONT);
    }
    wait_for_all(kGrace, stops_ + 1);
    for (int round = 0; round < kKillRounds && reap(); ++round) {
      for (const pid_t process : descendants()) kill(process, SIGKILL);
      wait_for_all(kKillRound, stops_ + 1);
    }
    if (reap()) outcome_.survivors = static_cast<int>(descendants().size());
    return outcome_;
  }

 private:
  /// Returns whether any process is left.
  bool reap() {
    int status = 0;
    pid_t ended = 0;
    while ((ended = waitpid(-1, &status, WNOHANG)) > 0) {
      if (ended != command_) continue;
      outcome_.status = status;
      command_ = 0;
    }
    return ended == 0;
  }

  void wait_for_signal(std::chrono::nanoseconds limit) {
    sigset_t wanted;
    sigemptyset(&wanted);
    for (const int number : {SIGCHLD, kStopSignal, kInterruptSignal}) sigaddset(&wanted, number);
    const timespec wait{limit / 1s, (limit % 1s).count()};
    siginfo_t info{};
    const int number = sigtimedwait(&wanted, &info, &wait);
    // A scheduler may send these signals to every process of a job, for the job's own use.
    const bool ours = info.si_code == SI_QUEUE || getppid() != parent_;
    if (number == kStopSignal && ours) ++stops_;
    if (number != kInterruptSignal || !ours) return;
    interrupted_ = true;
    if (command_ > 0) kill(command_, info.si_value.sival_int);
  }

  /// Returns whether all processes ended in time. Gives up once `stops` stops have been requested.
  bool wait_for_all(std::chrono::nanoseconds limit, int stops) {
    const auto deadline = std::chrono::steady_clock::now() + limit;
    while (reap()) {
      const auto left = deadline - std::chrono::steady_clock::now();
      if (left <= 0s || stops_ >= stops) return false;
      wait_for_signal(left);
    }
    return true;
  }

  pid_t parent_ = getppid();
  pid_t command_ = 0;
  int stops_ = 0;
  bool interrupted_ = false;
  ProcessSupervisor::Outcome outcome_;
};

[[noreturn]] void supervise(const Job& job, const sigset_t& mask, pid_t parent, int pipe) noexcept {
  if (job.log) setpgid(0, 0);
  prctl(PR_SET_CHILD_SUBREAPER, 1);
  prctl(PR_SET_PDEATHSIG, kStopSignal);
  SupervisorLoop loop;
  if (getppid() != parent) _exit(1);
  const ProcessSupervisor::Outcome outcome = loop.run(job, mask);
  _exit(write(pipe, &outcome, sizeof outcome) == sizeof outcome ? 0 : 1);
}

}  // namespace

ProcessSupervisor::ProcessSupervisor(const Job& job, const sigset_t& mask) {
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, &before);
  std::array<int, 2> ends = {-1, -1};
  const pid_t parent = getpid();
  if (pipe2(ends.data(), O_CLOEXEC | O_NONBLOCK) == 0) process_ = fork();
  if (process_ == 0) supervise(job, mask, parent, ends[1]);
  const int error = errno;
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  close(ends[1]);
  pipe_ = ends[0];
  if (process_ > 0) return;
  close(pipe_);
  throw Error("cannot start a process", {std::generic_category().message(error)},
              "check this machine's limits on memory, processes and open files");
}

ProcessSupervisor::~ProcessSupervisor() {
  if (process_ > 0) {
    stop();
    waitpid(process_, nullptr, 0);
  }
  close(pipe_);
}

void ProcessSupervisor::stop() const { sigqueue(process_, kStopSignal, {}); }

void ProcessSupervisor::interrupt(int signal) const {
  sigqueue(process_, kInterruptSignal, {.sival_int = signal});
}

std::optional<ProcessSupervisor::Outcome> ProcessSupervisor::poll() {
  if (waitpid(process_, nullptr, WNOHANG) == 0) return std::nullopt;
  process_ = -1;
  Outcome outcome;
  if (read(pipe_, &outcome, sizeof outcome) == sizeof outcome) return outcome;
  throw Error("the process that watched over the job was killed", {},
              "check that none of the job's ranks is still running");
}

}  // namespace ttrace
