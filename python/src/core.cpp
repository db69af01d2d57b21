// Binds the part of ttrace that needs no torch: comparing, reading and calibrating.
#include <pybind11/functional.h>
#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>

#include <mutex>

#include "live_run.h"
#include "translate.h"
#include "ttrace/agree.h"
#include "ttrace/compare.h"
#include "ttrace/reader.h"
#include "ttrace/render.h"
#include "ttrace/repeat.h"
#include "ttrace/rules_file.h"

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
  std::string json;
  std::string text;
  {
    const py::gil_scoped_release released;
    const Report report = make();
    json = to_json(report);
    text = to_text(report);
  }
  return {py::bytes(json), py::bytes(text)};
}

Rendered incomparable(const Problem& problem) {
  return render([&] { return Report{.problem = problem}; });
}

Rendered compare_traces(const Path& reference, const Path& candidate,
                        const std::optional<Path>& rules, const std::optional<std::string>& steps,
                        std::optional<double> rate) {
  return render([&] { return compare(reference, candidate, options_from(rules, steps, rate)); });
}

/// What `_capture` has put into a capsule. The two modules may be built with different pybind11s.
template <typename Content>
Content& inside(const py::object& capsule, const char* name) {
  void* content = PyCapsule_GetPointer(capsule.ptr(), name);
  if (content == nullptr) throw py::error_already_set();
  return *static_cast<Content*>(content);
}

void bind_live(py::module_& m) {
  py::class_<LiveRun>(m, "LiveRun", py::module_local())
      .def(py::init([](const Path& reference, const std::optional<Path>& rules,
                       const std::optional<std::string>& steps, std::optional<double> rate) {
        const py::gil_scoped_release released;
        return std::make_unique<LiveRun>(reference, options_from(rules, steps, rate));
      }))
      .def("steps",
           [](const LiveRun& run) { return std::pair(run.steps().begin, run.steps().end); })
      .def("undecided", &LiveRun::undecided)
      .def("before_any_step", [](const LiveRun& run) { return incomparable(run.steps_remain()); })
      .def("if_it_goes_on",
           [](const LiveRun& run) {
             const auto problem = run.if_it_goes_on();
             return problem ? std::optional(incomparable(*problem)) : std::nullopt;
           })
      .def("add", [](LiveRun& run, const py::object& step, const py::object& communicator) {
        Communicator& ranks = communicator.is_none()
                                  ? single_process()
                                  : inside<Communicator>(communicator, "ttrace.Communicator");
        auto& held = inside<HeldStep>(step, "ttrace.HeldStep");
        return render([&] { return run.add(std::move(held), ranks); });
      });
  m.def("incomparable",
        [](std::string summary, std::vector<std::string> evidence, std::string help) {
          return incomparable({std::move(summary), std::move(evidence), std::move(help)});
        });
}

void calibrate_steps(const Path& folder, const std::string& command,
                     const std::optional<std::string>& steps,
                     const std::optional<std::string>& format, bool overwrite,
                     const Repeat& repeat) {
  const auto other = format ? parse_dtype(*format) : std::nullopt;
  if (format && !(other && is_floating(*other) && size_of(*other) > 1)) {
    throw Error("cannot calibrate for " + *format, {},
                "give the dtype of the candidate's activations, such as torch.bfloat16");
  }
  const Run run{.command = command, .steps = steps ? parse_steps(*steps) : Steps{}};
  record_calibrated(folder, run, other, overwrite, repeat);
}

/// Python's threads may share a reader, and call it without the GIL.
struct SharedReader {
  SharedReader(const Path& trace, const std::optional<Path>& reference,
               const std::optional<Path>& rules)
      : reader(trace, reference, rules_from(rules)) {}

  TraceReader reader;
  std::mutex mutex;
};

void bind_reader(py::module_& m) {
  py::class_<WholeTensor>(m, "WholeTensor", py::buffer_protocol(), py::module_local())
      .def_readonly("shape", &WholeTensor::shape)
      .def_property_readonly("dtype", [](const WholeTensor& t) { return to_string(t.dtype); })
      .def_buffer([](WholeTensor& t) {
        return py::buffer_info(t.bytes.data(), 1, "B", std::ssize(t.bytes));
      });

  py::class_<SharedReader>(m, "Reader", py::module_local())
      .def(py::init<const Path&, const std::optional<Path>&, const std::optional<Path>&>())
      .def("steps", [](const SharedReader& shared) { return shared.reader.steps(); })
      .def(
          "names",
          [](SharedReader& shared, int step, const std::string& pattern) {
            const std::scoped_lock lock(shared.mutex);
            return shared.reader.names(step, pattern);
          },
          NoGil())
      .def(
          "microbatches",
          [](SharedReader& shared, int step) {
            const std::scoped_lock lock(shared.mutex);
            return shared.reader.microbatches(step);
          },
          NoGil())
      .def(
          "read",
          [](SharedReader& shared, std::string name, int step, std::optional<int> microbatch,
             std::optional<int> replica, bool widen) {
            const std::scoped_lock lock(shared.mutex);
            return shared.reader.read({std::move(name), step, microbatch, replica, widen});
          },
          NoGil());
}

}  // namespace
}  // namespace ttrace

PYBIND11_MODULE(_core, m) {
  py::register_local_exception_translator(ttrace::translate);
  m.def("compare", &ttrace::compare_traces);
  m.def("calibrate", &ttrace::calibrate_steps, ttrace::NoGil());
  ttrace::bind_reader(m);
  ttrace::bind_live(m);
}
