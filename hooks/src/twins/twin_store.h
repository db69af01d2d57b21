#pragma once

#include <atomic>
#include <map>
#include <mutex>

#include "ttrace/twins.h"

namespace ttrace::twins {

/// While it lives, this thread's ops run on the tensors that they are given, unseen by autograd
/// and by observers.
class RealOpsGuard {
 public:
  /// No tensor has this key, so excluding it changes nothing else. As part of torch's thread-local
  /// state, the flag follows an op into the threads that it starts.
  static constexpr auto kFlag = c10::DispatchKey::CustomRNGKeyId;

  RealOpsGuard();
  [[nodiscard]] static bool is_active();

 private:
  c10::impl::ExcludeDispatchKeyGuard excluded_;
  at::DisableRecordFunctionGuard unrecorded_;
};

/// Blocks until the work that this thread has queued on the device is done.
void wait_for_stream(c10::Device device);

/// Float64 or complex128 for a dtype that has twins, and otherwise the dtype itself.
[[nodiscard]] at::ScalarType wide_type(at::ScalarType type);
/// Whether the tensor is strided, and has memory of its own that can be read.
[[nodiscard]] bool is_dense(const at::Tensor& tensor);
/// Whether it is also of a dtype that has twins.
[[nodiscard]] bool is_narrow(const at::Tensor& tensor);
/// The dtype of a narrow tensor's real and imaginary parts.
[[nodiscard]] DType value_dtype(const at::Tensor& real);

/// Whether all finite values are as short as 0, 0.5 and 100 are. Rounding has not changed those.
[[nodiscard]] bool are_short(const at::Tensor& values);

/// The roundings that an ordinary run would have made on the way to some values.
struct Roundings {
  DType digits = DType::f64;   ///< The last one, if they have only been copied since.
  DType lineage = DType::f32;  ///< The coarsest in this step.
};

/// A collective that writes to twins. Their real tensors are behind until it has finished.
class Transfer {
 public:
  Transfer() = default;
  Transfer(const Transfer&) = delete;
  Transfer& operator=(const Transfer&) = delete;
  virtual ~Transfer() = default;

  /// Brings the real tensors up to date if the collective is done, and returns whether it is.
  virtual bool try_finish() = 0;
};

/// The twins of a process, and its leaks. Call its methods under a `RealOpsGuard`. It runs no op
/// and asks for no line while it holds its lock, because either may need the GIL.
class TwinStore {
 public:
  /// A thread that excludes this key counts as outside the step. No tensor has it, and like
  /// `RealOpsGuard`'s it lies below those that torch excludes inside a tensor subclass's code.
  static constexpr auto kOutsideStep = c10::DispatchKey::Vulkan;

  explicit TwinStore(SourceLine source_line) : source_line_(std::move(source_line)) {}

  [[nodiscard]] bool is_inside_step() const {
    return inside_step_ && !c10::impl::tls_is_dispatch_key_excluded(kOutsideStep);
  }
  void set_inside_step(bool inside);

  /// Whether the tensor's storage has a twin, of any dtype.
  [[nodiscard]] bool has_twin(const at::Tensor& tensor) const;

  /// The twin of any dense tensor that `op` is about to read, or else the tensor itself. Elements
  /// that were written behind the dispatcher's back are a leak, and their twins take their values.
  [[nodiscard]] at::Tensor read(const at::Tensor& real, std::string_view op);
  /// The twin of a narrow tensor whose old values do not matter.
  [[nodiscard]] at::Tensor target(const at::Tensor& real);

  /// Rounds the twin that an op has written into the real tensor, which it resizes if need be.
  /// `sources` are the roundings of what it was computed from.
  void round_back(const at::Tensor& real, const at::Tensor& wide, Roundings sources = {});
  /// A real tensor for an op's new result, which becomes its twin. It is `like` if that has the
  /// right sizes, and otherwise a new one of its dtype.
  [[nodiscard]] at::Tensor adopt(const at::Tensor& wide, at::ScalarType type,
                                 const at::Tensor& like = {}, Roundings sources = {});
  /// Gives the twin the real tensor's values.
  void widen(const at::Tensor& real);
  /// For a copy of all of a storage's bytes, as `copy.deepcopy` makes: copies its twins too.
  void copy_twins(const at::Tensor& from, const at::Tensor& to);
  /// Drops a twin that has no more digits than its real storage, and no transfer under way.
  void forget_if_plain(const at::Tensor& real);

  void begin_transfer(const at::Tensor& real, const std::shared_ptr<Transfer>& transfer);
  void end_transfer(const at::Tensor& real, const Transfer* transfer);

  [[nodiscard]] Roundings roundings(const at::Tensor& real) const;
  /// The coarsest dtype of the storage's twins. Float64 if it has none.
  [[nodiscard]] DType twinned_dtype(const at::Tensor& tensor) const;
  /// Makes the current line the one to report if the storage turns out to have been written.
  void set_origin(const at::Tensor& real);

  /// Without a line, it takes the current one.
  void add_leak(Leak leak);
  [[nodiscard]] std::vector<Leak> leaks() const;
  [[nodiscard]] DType take_leaked_precision() { return leaked_.exchange(DType::f64); }

 private:
  struct Twin {
    /// A weak reference keeps the address, which is the twin's key, from being used again.
    c10::weak_intrusive_ptr<c10::StorageImpl> real;
    c10::Storage wide;
    const void* address = nullptr;  ///< Of the real values, when the twin was last fitted to them.
    std::string origin;
    DType lineage = DType::f32;
    std::vector<std::pair<Slice, DType>> coarse_parts;  ///< With fewer digits than their dtype.
    std::vector<std::pair<Slice, std::shared_ptr<Transfer>>> transfers;
  };

  /// One storage can be used under several dtypes, as a buffer of bytes is.
  using Key = std::pair<const c10::StorageImpl*, at::ScalarType>;

  [[nodiscard]] static Key key_of(const at::Tensor& real);
  /// Undefined if there is none.
  [[nodiscard]] c10::Storage find(const at::Tensor& real);
  void insert(const at::Tensor& real, c10::Storage wide);
  void note_roundings(const at::Tensor& real, const at::Tensor& wide, Roundings sources);
  [[nodiscard]] bool is_in_flight(const at::Tensor& real);
  void verify(const at::Tensor& real, const at::Tensor& wide, std::string_view op);

  SourceLine source_line_;
  std::atomic<bool> inside_step_ = false;
  mutable std::mutex mutex_;
  std::map<Key, Twin> twins_;
  /// What has been inserted since dead storages' twins were last freed, and what was left then.
  std::size_t new_bytes_ = 0;
  std::size_t kept_bytes_ = 0;
  DType coarsest_ = DType::f32;  ///< Of all storages that have had a twin.
  std::vector<Leak> leaks_;
  std::atomic<DType> leaked_ = DType::f64;
};

}  // namespace ttrace::twins
