#include "ttrace/libtorch.h"

#include <torch/version.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <iostream>

#include "module_step.h"
#include "ttrace/trace.h"

namespace ttrace {
namespace {

constexpr std::chrono::minutes kWaitForRanks{10};

/// The step that is being traced. Modules deep in a model know nothing of the session.
struct OpenStep {
  static inline std::atomic<OpenStep*> current = nullptr;

  OpenStep(const std::vector<detail::ModuleView>& views, Tracer::Options options)
      : tracer(std::move(options)), modules(views, tracer) {
    tracer.observe_ops(true);
    current = this;
  }
  OpenStep(const OpenStep&) = delete;
  OpenStep& operator=(const OpenStep&) = delete;
  ~OpenStep() { current = nullptr; }

  Tracer tracer;
  ModuleStep modules;
};

void notice(int rank, const std::string& text) {
  if (rank == 0) std::cerr << "ttrace: " + text + "\n";
}

/// Unlike `std::exit`, this runs no destructor or exit handler that could save a model.
[[noreturn]] void end_process(int status) {
  std::cout.flush();
  std::ignore = std::fflush(nullptr);
  std::_Exit(status);
}

Run read_prepared_run(const std::filesystem::path& folder) {
  auto run = read_run(folder);
  if (!run) {
    throw Error("TTRACE_DIR names a folder that no ttrace command has prepared",
                {(folder / kRunFile).string() + " does not exist"},
                "start the job with `ttrace record` or `ttrace check`; on several nodes, the "
                "folder must be shared");
  }
  if (run->without_dropout) {
    throw Error("ttrace cannot turn off the dropout of a C++ program", {},
                "set its rates to 0 for the check");
  }
  // The learning rate is not known here, so every step counts.
  if (run->learning_steps) run->steps.end = run->steps.begin + *run->learning_steps;
  return std::move(*run);
}

}  // namespace

struct Session::State {
  std::filesystem::path folder;
  Run run;
  int rank = 0;
  int world_size = 1;
  std::function<void()> before_exit;
  int steps = 0;

  void load_weights(const std::vector<detail::ModuleView>& modules) const {
    const Plan plan(folder / kPlanFile);
    for (const detail::ModuleView& module : modules) {
      for (const auto& [key, tensor] : module.parameters) {
        if (tensor.defined())
          load_weight(plan, join_name(module.name, key), {tensor.detach()}, rank, world_size);
      }
    }
  }

  void trace(const std::vector<detail::ModuleView>& modules, const std::function<void()>& body,
             int step) const {
    if (step == 0 && !run.weights_from.empty()) load_weights(modules);
    if (!run.steps.contains(step) && !run.jitter) return body();
    OpenStep open(modules, {.folder = folder, .run = run, .step = step, .rank = rank});
    body();
    open.tracer.observe_ops(false);
    Header header{run.id, step, rank, world_size, {}, open.modules.finish()};
    header.facts.insert(
        {{"command", run.command}, {"level", "modules"}, {"version:torch", TORCH_VERSION}});
    open.tracer.commit(std::move(header));
  }
};

Session::Session(int rank, int world_size, std::function<void()> before_exit) {
  if (rank < 0 || rank >= world_size) {
    throw Error("there is no rank " + std::to_string(rank) + " of " + std::to_string(world_size),
                {}, "pass this process's rank, from 0, and then the number of ranks");
  }
  const char* folder = std::getenv("TTRACE_DIR");
  if (folder == nullptr || *folder == '\0') {
    notice(rank, "tracing is off; run this under `ttrace record` or `ttrace check`");
    return;
  }
  state_ = std::make_unique<State>(
      State{folder, read_prepared_run(folder), rank, world_size, std::move(before_exit)});
}

Session::~Session() = default;

void Session::trace_modules(const std::vector<detail::ModuleView>& modules,
                            const std::function<void()>& step) {
  if (detail::is_tracing())
    throw Error("traced steps cannot be nested", {}, "call trace once for each step");
  State& state = *state_;
  const int number = state.steps++;
  try {
    state.trace(modules, step, number);
  } catch (const std::exception& failure) {
    if (!state.run.altered()) throw;
    std::cerr << "error: " << failure.what() << '\n';
    end_process(1);
  }
  if (!(state.run.altered() || state.run.stops) || state.steps != state.run.steps.end) return;
  // A rank that left first would break the others' last collectives.
  wait_for_ranks(state.folder, number, state.world_size, kWaitForRanks);
  notice(state.rank,
         "the check needs no more steps, so this run ends here, before it can save anything");
  if (state.before_exit) state.before_exit();
  end_process(0);
}

at::Tensor tap(const std::string& name, const at::Tensor& tensor) {
  if (OpenStep* open = OpenStep::current) open->tracer.tap(name, tensor);
  return tensor;
}

bool detail::is_tracing() { return OpenStep::current != nullptr; }

std::vector<at::Tensor> detail::call_module(const void* address, const Tensors& inputs,
                                            const std::function<Tensors()>& compute) {
  return OpenStep::current.load()->modules.call(address, inputs, compute);
}

void detail::record_gradients(const std::vector<at::Tensor>& parameters) {
  if (OpenStep* open = OpenStep::current) open->modules.record_gradients(parameters);
}

}  // namespace ttrace
