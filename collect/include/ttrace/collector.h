#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/record_function.h>
#include <c10/core/GradMode.h>
#include <unistd.h>

#include <functional>

#include "ttrace/copy_queue.h"
#include "ttrace/sink.h"
#include "ttrace/sketcher.h"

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
  /// A handle to what the collector keeps of a tensor: a host copy, or the sums for its sketch.
  struct Snapshot {
    std::size_t row = SIZE_MAX;
  };

  enum class Keep : std::uint8_t { as_the_run_asks, whole };

  explicit Collector(std::unique_ptr<Sink> sink, TwinOf twin_of = {}, const Run& run = {})
      : twin_of_(std::move(twin_of)), policy_(run), sink_(std::move(sink)) {}
  Collector(const Collector&) = delete;
  Collector& operator=(const Collector&) = delete;
  ~Collector() { close(); }

  /// Fills in the record's dtype, its shape unless it holds a flat range, and the tensor's own
  /// layout, which goes before any that the record has. A tensor that cannot be stored leaves a
  /// record that says why. `substitute` is the tensor that replaces it in the run, if any.
  /// The caller may overwrite the tensor as soon as this returns.
  void add(Record record, const LocalTensor& local, const at::Tensor& substitute = {},
           Keep keep = Keep::as_the_run_asks);

  /// `update` is the record that `add_update` will get. Without it, the copy is whole.
  [[nodiscard]] Snapshot snapshot(const at::Tensor& tensor,
                                  const std::optional<Record>& update = {});
  void forget(Snapshot snapshot) { std::ignore = copy_of(snapshot, true); }
  /// Whether any bit of the tensor, or of its sketch, differs from the snapshot's.
  [[nodiscard]] bool changed(Snapshot before, const at::Tensor& tensor);
  /// Adds `after - before`, in at least FP32, and frees the snapshot.
  void add_update(Record record, Snapshot before, const LocalTensor& after);

  /// As `Sink::commit`.
  std::optional<HeldStep> commit(Header header, std::vector<Call> calls);
  /// Frees the sink and the snapshots. An `add` on another thread keeps the sink until it returns.
  void close();

  [[nodiscard]] bool in_forked_child() const { return ::getpid() != owner_; }

 private:
  struct Kept {
    Record record;  ///< With the tensor's dtype and shape, and the form of its sketch.
    std::vector<at::Tensor> parts;  ///< Empty if no copy could be made.
  };

  [[nodiscard]] std::shared_ptr<Sink> open_sink();
  [[nodiscard]] Kept copy_of(Snapshot snapshot, bool release);

  /// Calls `store(sink, record)`, or adds the record with the reason why it has no values.
  template <typename Store>
  void add_with(Record record, const LocalTensor& local, Store store);
  void store_whole(const std::shared_ptr<Sink>& sink, const Record& record,
                   const at::Tensor& values);

  /// The tensor itself, or in exact mode its twin, whose dtypes then go into the record.
  [[nodiscard]] at::Tensor stored_values(Record& record, const at::Tensor& tensor) const;

  TwinOf twin_of_;
  SketchPolicy policy_;
  CopyQueue copies_;
  pid_t owner_ = ::getpid();
  std::mutex mutex_;
  std::shared_ptr<Sink> sink_;
  std::vector<Kept> snapshots_;
};

}  // namespace ttrace
