#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/record_function.h>
#include <c10/core/GradMode.h>
#include <unistd.h>

#include <functional>

#include "ttrace/sink.h"

namespace ttrace {

/// This rank's shard as a plain tensor, and its declared layout.
struct LocalTensor {
  at::Tensor tensor;
  Layout layout;
  /// For FP8: what the values were multiplied by before they were cast. Otherwise undefined.
  at::Tensor scale;
};

/// Unwraps a Python tensor subclass, such as a DTensor. It may be called from any thread.
using Unwrap = std::function<LocalTensor(const at::Tensor&)>;

/// In exact mode, the values to store in place of a tensor's own.
struct ExactValues {
  at::Tensor values;
  TwinDTypes dtypes;
};

using TwinOf = std::function<ExactValues(Role, const at::Tensor&)>;

/// A view of the local values, outside autograd.
[[nodiscard]] LocalTensor to_local(const at::Tensor& tensor, const Unwrap& unwrap);

/// While it lives, this thread's tensor operations are hidden from autograd, autocast, observers
/// and dispatch modes. Selective checkpointing, for one, counts the operations that it sees.
class UnobservedGuard {
 public:
  UnobservedGuard();

 private:
  c10::AutoGradMode no_grad_;
  c10::impl::ExcludeDispatchKeyGuard excluded_;
  at::DisableRecordFunctionGuard unrecorded_;
};

[[nodiscard]] std::optional<DType> dtype_of(at::ScalarType type);
[[nodiscard]] at::ScalarType scalar_type_of(DType dtype);

/// Takes one step's tensors off their device and into a sink. Thread-safe. Once it is closed, and
/// in a forked child, it takes nothing.
class Collector {
 public:
  /// A handle to a host copy that the collector keeps.
  struct Snapshot {
    std::size_t row = SIZE_MAX;
  };

  explicit Collector(std::unique_ptr<Sink> sink, TwinOf twin_of = {})
      : twin_of_(std::move(twin_of)), sink_(std::move(sink)) {}
  Collector(const Collector&) = delete;
  Collector& operator=(const Collector&) = delete;
  ~Collector() { close(); }

  /// Fills in the record's dtype, its shape unless it holds a flat range, and the tensor's own
  /// layout, which goes before any that the record has. A tensor that cannot be stored leaves a
  /// record that says why. `substitute` is the tensor that replaces it in the run, if any.
  /// The caller may overwrite the tensor as soon as this returns.
  void add(Record record, const LocalTensor& local, const at::Tensor& substitute = {});

  [[nodiscard]] Snapshot snapshot(const at::Tensor& tensor);
  void forget(Snapshot snapshot) { std::ignore = copy_of(snapshot, true); }
  /// Whether any bit of the tensor differs from the snapshot's.
  [[nodiscard]] bool changed(Snapshot before, const at::Tensor& tensor);
  /// Adds `after - before`, in at least FP32, and frees the snapshot.
  void add_update(Record record, Snapshot before, const LocalTensor& after);

  /// As `Sink::commit`.
  std::optional<HeldStep> commit(Header header, std::vector<Call> calls);
  /// Frees the sink and the snapshots. An `add` on another thread keeps the sink until it returns.
  void close();

  [[nodiscard]] bool in_forked_child() const { return ::getpid() != owner_; }

 private:
  [[nodiscard]] std::shared_ptr<Sink> open_sink();
  /// Undefined if no copy could be made.
  [[nodiscard]] at::Tensor copy_of(Snapshot snapshot, bool release);

  /// The tensor itself, or in exact mode its twin, whose dtypes then go into the record.
  [[nodiscard]] at::Tensor stored_values(Record& record, const at::Tensor& tensor) const;

  TwinOf twin_of_;
  pid_t owner_ = ::getpid();
  std::mutex mutex_;
  std::shared_ptr<Sink> sink_;
  std::vector<at::Tensor> snapshots_;
};

}  // namespace ttrace
