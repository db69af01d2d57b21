#pragma once

#include "twins/twin_call.h"

namespace ttrace::twins {

/// Runs each op in the job's own dtypes too, on its twins' values rounded, and keeps the ops whose
/// result is then far off. Thread-safe.
class DigitMeter {
 public:
  [[nodiscard]] static DigitMeter& instance();

  void start(SourceLine source_line);
  void set_module(std::string module);
  /// Of nested modules that return one tensor, the innermost computed it.
  void set_module_in_backward(std::string module);
  /// Turns it off, and returns the worst call of each op at each line of each module.
  [[nodiscard]] std::vector<LostDigits> finish();

  /// The op's first result as an ordinary run would compute it. Call it before the op has written
  /// anything. Undefined if there is nothing to measure.
  [[nodiscard]] at::Tensor rounded_result(const TwinCall& call) const;
  /// `exact` is the twin of `real`, which the job gets.
  void add(const TwinCall& call, const at::Tensor& rounded, const at::Tensor& exact,
           const at::Tensor& real);

 private:
  /// The squared error that a tensor has gathered as a running sum.
  struct RunningSum {
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;  ///< Keeps the key from being used again.
    double squares = 0;
    DType dtype = DType::f32;
  };
  using Place = std::pair<const c10::StorageImpl*, std::int64_t>;

  [[nodiscard]] double with_earlier_terms(const TwinCall& call, DType dtype, const at::Tensor& real,
                                          double squares);

  std::atomic<bool> on_ = false;
  std::mutex mutex_;
  SourceLine source_line_;
  std::string module_;
  std::atomic<bool> just_got_gradient_ = false;  ///< No op has run since `module_` got its own.
  std::map<Place, RunningSum> sums_;
  std::size_t prune_at_ = 0;
  std::map<std::array<std::string, 3>, LostDigits> worst_;
};

}  // namespace ttrace::twins
