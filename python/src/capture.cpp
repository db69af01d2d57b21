// Binds the part of ttrace that sees torch. It is built once for each torch release.
#include <pybind11/chrono.h>
#include <pybind11/functional.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "paths.h"
#include "translate.h"
#include "ttrace/alter.h"
#include "ttrace/group_communicator.h"
#include "ttrace/memory_sink.h"
#include "ttrace/missing_steps.h"
#include "ttrace/trace.h"
#include "ttrace/tracer.h"
#include "ttrace/twins.h"

namespace py = pybind11;

namespace ttrace {
namespace {

using PyUnwrap = std::function<std::tuple<at::Tensor, std::string, std::optional<at::Tensor>>(
    const at::Tensor&)>;
using NoGil = py::call_guard<py::gil_scoped_release>;

/// Shared, because copying a Python function takes the GIL.
Unwrap adapt(PyUnwrap unwrap) {
  return [shared = std::make_shared<PyUnwrap>(std::move(unwrap))](const at::Tensor& tensor) {
    auto [local, layout, scale] = (*shared)(tensor);
    return LocalTensor{std::move(local), parse_layout(layout), scale.value_or(at::Tensor())};
  };
}

void bind_run(py::module_& m) {
  py::class_<Steps>(m, "Steps")
      .def_readonly("begin", &Steps::begin)
      .def_readonly("end", &Steps::end)
      .def("contains", &Steps::contains);
  py::class_<Padding>(m, "Padding")
      .def_readonly("size", &Padding::size)
      .def_readonly("kept", &Padding::kept);
  py::enum_<Sketching>(m, "Sketching")
      .value("as_scripted", Sketching::as_scripted)
      .value("never", Sketching::never)
      .value("if_large", Sketching::if_large)
      .value("always", Sketching::always);
  m.attr("LARGE_STEP_BYTES") = kLargeStepBytes;
  py::class_<Run>(m, "Run")
      .def(py::init<>())
      .def_readwrite("id", &Run::id)
      .def_readwrite("command", &Run::command)
      .def_readwrite("steps", &Run::steps)
      .def_property_readonly("jittered", [](const Run& run) { return run.jitter.has_value(); })
      .def_property_readonly("loads_weights",
                             [](const Run& run) { return !run.weights_from.empty(); })
      .def_property_readonly(
          "isolated", [](const Run& run) { return run.substitution == Substitution::activations; })
      .def_readonly("without_dropout", &Run::without_dropout)
      .def_readonly("stops", &Run::stops)
      .def_readonly("exact", &Run::exact)
      .def_readwrite("sketching", &Run::sketching)
      .def_readonly("whole", &Run::whole)
      .def_readonly("keeps_weights", &Run::keeps_weights)
      .def_readonly("masked_padding", &Run::masked_padding)
      .def_readonly("max_loss_scale", &Run::max_loss_scale)
      .def_readonly("learning_steps", &Run::learning_steps)
      .def_readonly("saves_checkpoints", &Run::saves_checkpoints)
      .def_readonly("forward_only", &Run::forward_only)
      .def_readonly("split_compiled", &Run::split_compiled)
      .def_readonly("audits", &Run::audits)
      .def_readonly("nudged", &Run::nudged)
      .def_property_readonly(
          "nudge_scale", [](const Run& run) { return run.nudges_faintly ? Run::kFaintNudge : 1; })
      .def_property_readonly("altered", &Run::altered);
  m.def("parse_steps", &parse_steps);
  m.def("read_run", &read_run);
  m.def("new_run_id", &new_run_id);
  m.def("step_path", &step_path);
  m.def("covers", &covers);
  m.def("describe_ranks", &describe_ranks);
  m.def("new_incomplete_marker", &new_incomplete_marker);
  m.def("wait_for_ranks", &wait_for_ranks, NoGil());

  py::class_<Plan>(m, "Plan")
      .def(py::init([](const std::filesystem::path& folder) { return Plan(folder / kPlanFile); }))
      .def("shape_of_weight", &Plan::shape_of_weight)
      .def("load", [](const Plan& plan, const std::string& name, const at::Tensor& local,
                      const std::string& layout, int rank, int world_size) {
        load_weight(plan, name, {local.detach(), parse_layout(layout)}, rank, world_size);
      });
}

/// `_core` may be built with another pybind11, so objects reach it in capsules.
template <typename Value>
py::capsule to_capsule(std::unique_ptr<Value> value, const char* name) {
  py::capsule capsule(value.get(), name, [](PyObject* self) {
    delete static_cast<Value*>(PyCapsule_GetPointer(self, PyCapsule_GetName(self)));
  });
  std::ignore = value.release();
  return capsule;
}

py::capsule communicator_of(const c10::intrusive_ptr<c10d::ProcessGroup>& group,
                            const std::string& device, std::chrono::milliseconds timeout) {
  return to_capsule(group_communicator(group, c10::Device(device), timeout), "ttrace.Communicator");
}

Record make_record(std::string module, const std::string& role, std::string path,
                   const std::string& layout, Shape shape,
                   std::optional<std::pair<std::int64_t, std::int64_t>> flat, int call) {
  const auto parsed = parse_role(role);
  if (!parsed) throw py::value_error("unknown role " + role);
  Record record{.id = {0, std::move(module), call, *parsed, std::move(path)},
                .shape = std::move(shape),
                .layout = parse_layout(layout)};
  if (flat) record.flat = Slice{flat->first, flat->second};
  return record;
}

void bind_tracer(py::module_& m) {
  const py::class_<Collector::Snapshot> snapshot(m, "Snapshot");
  py::class_<ModuleInfo>(m, "ModuleInfo")
      .def(py::init([](std::string name, std::string type, int chunk, bool captured,
                       bool has_weights, const std::string& output, const std::string& input_grad) {
        return ModuleInfo{
            std::move(name),      std::move(type),         chunk, captured, has_weights,
            parse_layout(output), parse_layout(input_grad)};
      }));
  py::class_<Record>(m, "Record")
      .def(py::init(&make_record), py::arg("module"), py::arg("role"), py::arg("path"),
           py::arg("layout") = "", py::arg("shape") = Shape{}, py::arg("flat") = py::none(),
           py::arg("call") = 0);
  py::class_<Tracer::Frame>(m, "Frame")
      .def_property_readonly("module", [](const Tracer::Frame& frame) { return frame.info.name; });

  py::class_<Tracer>(m, "Tracer")
      .def(
          py::init([](std::optional<std::filesystem::path> folder, Run run, int step, int rank,
                      PyUnwrap unwrap, SourceLine source_line, std::int64_t max_held_bytes) {
            return std::make_unique<Tracer>(Tracer::Options{.folder = std::move(folder),
                                                            .run = std::move(run),
                                                            .step = step,
                                                            .rank = rank,
                                                            .max_held_bytes = max_held_bytes,
                                                            .unwrap = adapt(std::move(unwrap)),
                                                            .source_line = std::move(source_line)});
          }),
          py::arg("folder"), py::arg("run"), py::arg("step"), py::arg("rank"), py::arg("unwrap"),
          py::arg("source_line"), py::arg("max_held_bytes") = INT64_MAX)
      .def("observe_ops", &Tracer::observe_ops)
      .def("enter", &Tracer::enter, NoGil())
      .def("leave", &Tracer::leave, NoGil())
      .def("add_opaque_output", &Tracer::add_opaque_output, NoGil())
      .def("substitute", &Tracer::substitute, NoGil())
      .def("tap", &Tracer::tap, NoGil())
      .def("add", &Tracer::add, NoGil())
      .def("snapshot", &Tracer::snapshot, NoGil())
      .def("forget", &Tracer::forget, NoGil())
      .def("changed", &Tracer::changed, NoGil())
      .def("abandon", &Tracer::abandon, NoGil())
      .def("add_update", &Tracer::add_update, NoGil())
      .def("commit",
           [](Tracer& tracer, const Run& run, int step, int rank, int world_size,
              const std::vector<std::tuple<std::string, int, int>>& axes,
              std::map<std::string, std::string> facts) -> py::object {
             Header header{run.id, step, rank, world_size, {}, std::move(facts)};
             for (const auto& [axis, index, size] : axes)
               header.axes.push_back({axis, index, size});
             std::optional<HeldStep> held;
             {
               const py::gil_scoped_release released;
               held = tracer.commit(std::move(header));
             }
             if (!held) return py::none();
             return to_capsule(std::make_unique<HeldStep>(std::move(*held)), "ttrace.HeldStep");
           });
}

void bind_twins(py::module_ m) {
  py::enum_<Leak::Kind>(m, "Export")
      .value("numpy", Leak::Kind::numpy)
      .value("pickle", Leak::Kind::pickle);
  m.def("start", &twins::start);
  m.def("set_inside_step", &twins::set_inside_step);
  m.def("outside_step", &twins::outside_step);
  m.def("from_numbers", &twins::from_numbers);
  m.def("note_export", &twins::note_export, NoGil());
  m.def("note_address_taken", &twins::note_address_taken, NoGil());
}

}  // namespace
}  // namespace ttrace

PYBIND11_MODULE(_capture, m) {
  py::register_local_exception_translator(ttrace::translate);
  ttrace::bind_run(m);
  m.def("communicator_of", &ttrace::communicator_of);
  ttrace::bind_tracer(m);
  ttrace::bind_twins(m.def_submodule("twins"));
}
