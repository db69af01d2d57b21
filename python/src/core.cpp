// Binds the part of ttrace that needs no torch: comparing, reading, calibrating and checking.
#include <pybind11/functional.h>
#include <pybind11/stl.h>

#include "paths.h"
#include "translate.h"
#include "ttrace/agree.h"
#include "ttrace/compare.h"
#include "ttrace/gate.h"
#include "ttrace/kernel_error.h"
#include "ttrace/live_check.h"
#include "ttrace/reader.h"
#include "ttrace/record_trace.h"
#include "ttrace/render.h"

namespace py = pybind11;

namespace ttrace {
namespace {

using Path = std::filesystem::path;
using NoGil = py::call_guard<py::gil_scoped_release>;

Rules rules_from(const std::optional<Path>& path) { return path ? load_rules(*path) : Rules(); }

CompareOptions options_from(const std::optional<Path>& rules,
                            const std::optional<std::string>& steps, std::optional<double> rate) {
  CompareOptions options{.rules = rules_from(rules)};
  if (steps) options.steps = parse_steps(*steps);
  if (rate && !(*rate > 0 && *rate < 1)) {
    throw Error(std::to_string(*rate) + " is not a false-alarm rate", {},
                "give a share between 0 and 1, such as 1e-3");
  }
  if (rate) options.false_alarm_rate = *rate;
  return options;
}

/// A report as JSON and as text.
using Rendered = std::pair<py::bytes, py::bytes>;

/// Makes a report without the GIL.
Rendered render(const std::function<Report()>& make) {
  const auto texts = [&] {
    const py::gil_scoped_release released;
    const Report report = make();
    return std::pair(to_json(report), to_text(report));
  };
  return texts();
}

Rendered rendered(const Report& report) { return {to_json(report), to_text(report)}; }

Rendered compare_traces(const Path& reference, const Path& candidate,
                        const std::optional<Path>& rules, const std::optional<std::string>& steps,
                        std::optional<double> rate, std::optional<int> step_offset) {
  return render([&] {
    CompareOptions options = options_from(rules, steps, rate);
    options.step_offset = step_offset;
    return compare(reference, candidate, options);
  });
}

using Three = std::array<double, 3>;

/// The error, the gain and the worst row: of the reference, of the candidate, and their limits.
std::array<Three, 3> judge_buffers(const std::array<py::buffer, 3>& buffers,
                                   std::int64_t row_length, const std::string& dtype,
                                   std::int64_t reduction, std::int64_t results) {
  const auto values = [&](std::size_t i) {
    const py::buffer_info info = buffers.at(i).request();
    return std::span(static_cast<const double*>(info.ptr),
                     info.size * info.itemsize / sizeof(double));
  };
  const auto [ours, theirs, limit] =
      judge_kernel({values(0), values(1), values(2), row_length,
                    parse_dtype(dtype).value_or(DType::bf16), reduction},
                   results);
  const auto three = [](const Statistics& s) {
    return Three{s.non_finite > 0 ? INFINITY : s.error, std::abs(s.gain), s.row};
  };
  return {three(ours), three(theirs), Three{limit.error, limit.gain, limit.row}};
}

/// What `_capture` has put into a capsule. The two modules may be built with different pybind11s.
template <typename Content>
Content& from_capsule(const py::object& capsule, const char* name) {
  void* content = PyCapsule_GetPointer(capsule.ptr(), name);
  if (content == nullptr) throw py::error_already_set();
  return *static_cast<Content*>(content);
}

void bind_live(py::module_& m) {
  py::class_<LiveCheck>(m, "LiveCheck", py::module_local())
      .def(py::init([](const Path& reference, const std::optional<Path>& rules,
                       const std::optional<std::string>& steps, std::optional<double> rate) {
        const py::gil_scoped_release released;
        return std::make_unique<LiveCheck>(reference, options_from(rules, steps, rate));
      }))
      .def("steps",
           [](const LiveCheck& run) { return std::pair(run.steps().begin, run.steps().end); })
      .def("undecided", &LiveCheck::undecided)
      .def("before_any_step", [](const LiveCheck& run) { return rendered(run.steps_remain()); })
      .def("if_it_goes_on",
           [](const LiveCheck& run) {
             const auto report = run.if_it_goes_on();
             return report ? std::optional(rendered(*report)) : std::nullopt;
           })
      .def("add", [](LiveCheck& run, const py::object& step, const py::object& communicator) {
        Communicator& ranks = communicator.is_none()
                                  ? single_process()
                                  : from_capsule<Communicator>(communicator, "ttrace.Communicator");
        auto& held = from_capsule<HeldStep>(step, "ttrace.HeldStep");
        return render([&] { return run.add(std::move(held), ranks); });
      });
  m.def("incomparable", [](std::string summary, std::vector<std::string> evidence,
                           std::string help) {
    return rendered({.problem = Problem{std::move(summary), std::move(evidence), std::move(help)}});
  });
}

/// Runs jobs through a Python function of the command, the trace's folder and the log. That
/// enforces its own timeout, and returns whether the job succeeded.
struct PythonLauncher final : Launcher {
  using RunJob = std::function<bool(const std::string&, const Path&, const std::optional<Path>&)>;
  using Print = std::function<void(const std::string&)>;

  PythonLauncher(RunJob run, Print print) : run_job(std::move(run)), print_line(std::move(print)) {}

  JobResult run(const Job& job) override {
    JobResult result;
    if (!run_job(job.arguments.back(), job.trace.value(), job.log))
      result.failure = "exited with status 1";
    if (job.log) result.evidence = log_evidence(*job.log);
    return result;
  }
  void set_status(const std::string& text) override { print(text); }
  void print(const std::string& text) override {
    if (print_line) print_line(printable(text));
  }

  RunJob run_job;
  Print print_line;  ///< May be empty.
};

Rendered check_commands(const std::string& reference, const std::string& candidate,
                        const std::map<std::string, std::string>& settings,
                        const PythonLauncher::RunJob& run, const PythonLauncher::Print& print) {
  PythonLauncher launcher(run, print);
  return render([&] {
    Report report;
    const auto problem = catch_problem([&] {
      Gate gate{.reference = {.command = reference}, .candidates = {{.command = candidate}}};
      for (const auto& [key, text] : settings) apply_setting(gate, key, text);
      report = only_report(run_gate(gate, launcher));
    });
    return problem ? Report{.problem = problem} : report;
  });
}

void calibrate_steps(const Path& folder, const std::string& command,
                     const std::optional<std::string>& steps,
                     const std::optional<std::string>& dtype, bool overwrite,
                     const PythonLauncher::RunJob& run) {
  const auto parsed = dtype ? parse_dtype(*dtype) : std::nullopt;
  if (dtype && !(parsed && is_floating(*parsed) && size_of(*parsed) > 1)) {
    throw Error("cannot calibrate for " + *dtype, {},
                "give the dtype of the candidate's activations, such as torch.bfloat16");
  }
  PythonLauncher launcher(run, nullptr);
  record_in_process({.command = {"sh", "-c", command},
                     .folder = folder,
                     .run = {.steps = steps ? parse_steps(*steps) : Steps{}},
                     .overwrite = overwrite},
                    parsed, launcher);
}

void bind_reader(py::module_& m) {
  py::class_<WholeTensor>(m, "WholeTensor", py::buffer_protocol(), py::module_local())
      .def_readonly("shape", &WholeTensor::shape)
      .def_property_readonly("dtype", [](const WholeTensor& t) { return to_string(t.dtype); })
      .def_buffer([](WholeTensor& t) {
        return py::buffer_info(t.bytes.data(), 1, "B", std::ssize(t.bytes));
      });

  py::class_<TraceReader>(m, "Reader", py::module_local())
      .def(py::init([](const Path& trace, const std::optional<Path>& reference,
                       const std::optional<Path>& rules) {
        return std::make_unique<TraceReader>(trace, reference, rules_from(rules));
      }))
      .def("steps", &TraceReader::steps)
      .def("names", &TraceReader::names, NoGil())
      .def("microbatches", &TraceReader::microbatches, NoGil())
      .def("read", [](TraceReader& reader, std::string name, int step,
                      std::optional<int> microbatch, std::optional<int> replica, bool widen) {
        const py::gil_scoped_release released;
        try {
          return reader.read({std::move(name), step, microbatch, replica, widen});
        } catch (const NotAligned& error) {
          throw Error(error.problem().summary, {to_text(error.reason)}, error.problem().help);
        }
      });
}

}  // namespace
}  // namespace ttrace

PYBIND11_MODULE(_core, m) {
  py::register_local_exception_translator(ttrace::translate);
  m.def("compare", &ttrace::compare_traces);
  m.def("judge_kernel", &ttrace::judge_buffers);
  m.def("check", &ttrace::check_commands);
  m.def("calibrate", &ttrace::calibrate_steps, ttrace::NoGil());
  ttrace::bind_reader(m);
  ttrace::bind_live(m);
}
