#pragma once

#include <atomic>
#include <utility>

#include "ttrace/cast_taps.h"
#include "ttrace/gradient_taps.h"
#include "ttrace/in_flight.h"
#include "ttrace/op_taps.h"
#include "ttrace/twin_taps.h"

namespace ttrace {

/// A module of the traced model.
struct ModuleInfo {
  std::string name;
  std::string type;
  int chunk = 0;
  bool captured = true;
  bool has_weights = false;
  /// The declared placements of the first output and of the first input's gradient.
  Layout output_layout;
  Layout input_grad_layout;
};

using NamedTensors = std::vector<std::pair<std::string, at::Tensor>>;

/// Traces one step on one rank. Thread-safe: recomputation runs on autograd's threads.
class Tracer {
 public:
  struct Options {
    /// Without one, the step is kept in host memory.
    std::optional<std::filesystem::path> folder;
    Run run;
    int step = 0;  ///< A step outside `run.steps` is altered but not stored.
    int rank = 0;
    std::int64_t max_held_bytes = INT64_MAX;  ///< For a step that is kept in memory.
    Unwrap unwrap;
    SourceLine source_line = [] { return std::string(); };
  };

  /// A module call that is under way.
  struct Frame {
    ModuleInfo info;
    CallLog::Entry entry;
    std::uint64_t first_node = 0;
    std::vector<GradientTaps::Input> inputs;
    bool uses_floats = false;  ///< It has weights or a floating-point input.
  };

  explicit Tracer(Options options);

  /// Starts or stops watching the ops of the calling thread.
  void observe_ops(bool on);

  [[nodiscard]] Frame enter(const ModuleInfo& info, const NamedTensors& inputs);
  /// Returns replacements for the outputs, or none. Pass no outputs if the call has thrown.
  std::vector<at::Tensor> leave(const Frame& frame, const NamedTensors& outputs);

  /// Lists a result of the call as not captured. Call it before `leave`.
  void add_opaque_output(const Frame& frame, const std::string& path, const std::string& why);

  /// Records a tensor and its gradient as a call that returns its input. `name` is relative to the
  /// innermost call under way, whose own code is blamed if the tensor is wrong.
  void tap(const std::string& name, const at::Tensor& tensor);

  /// Stores a tensor that belongs to the step and to no call.
  void add(Record record, const at::Tensor& tensor);
  /// In an isolated run, overwrites a tensor of a parameter with the reference's starting values.
  void substitute(Record record, const at::Tensor& tensor);
  /// Keeps a copy or a sketch of a parameter, for `add_update` with the same record.
  [[nodiscard]] Collector::Snapshot snapshot(const Record& update, const at::Tensor& tensor);
  void forget(Collector::Snapshot snapshot);
  [[nodiscard]] bool changed(Collector::Snapshot before, const at::Tensor& tensor);
  void add_update(Record record, Collector::Snapshot before, const at::Tensor& after);

  /// Finishes the file, or returns the step that was kept in memory. Throws `Error` if it could not
  /// be stored, or if no module ran. Either way it ends as `abandon` does.
  std::optional<HeldStep> commit(Header header);

  /// Frees the step's memory, thread and descriptors now, even if this tracer or the autograd graph
  /// lives on. Later calls record nothing. Call it on the thread that called `observe_ops`.
  void abandon();

 private:
  void store_activation(const Call& call, Record record, const at::Tensor& tensor);
  [[nodiscard]] GradientTaps::Watch watch_gradient(const Call& call, Record record);

  Options options_;
  std::atomic<bool> abandoned_ = false;
  TwinTaps twins_;
  std::unique_ptr<Collector> collector_;
  CallLog log_;
  Alterations alterations_;
  StepState state_;
  GradientTaps taps_;
  MarkTaps marks_;
  CastTaps casts_;
  InFlightTensors in_flight_;
  OpTaps ops_;
  std::optional<OpObserver> observer_;
};

}  // namespace ttrace
