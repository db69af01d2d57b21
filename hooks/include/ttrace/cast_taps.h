#pragma once

#include <atomic>
#include <set>

#include "ttrace/step_state.h"

namespace ttrace {

/// Watches the casts to a lower precision inside modules, which widen a comparison's thresholds.
/// A cast counts only once its result has reached a recorded tensor. Thread-safe.
class CastTaps {
 public:
  CastTaps(const StepState& state, bool on_twins);

  OpObserver::After before(const OpObserver::Op& op);
  /// Counts the casts that this tensor was computed from.
  void note_recorded(const at::Tensor& tensor);
  /// Whether the call's own code has cast to FP8, and such a cast counts.
  [[nodiscard]] bool quantizes(int row) const;
  [[nodiscard]] std::map<std::string, std::string> facts() const;

 private:
  using Facts = std::map<std::string, std::string>;

  OpObserver::After follow_casts(const OpObserver::Op& op);
  void note_cast(const at::Tensor& target, const at::Tensor& source);
  void note_stale_casts(const OpObserver::Op& op);
  /// The casts that do not count yet, and that the tensors were computed from.
  [[nodiscard]] Facts casts_behind(std::span<const at::Tensor> tensors) const;
  void pass_on(const Facts& casts, std::span<const at::Tensor> results);
  void count(Facts casts);

  StepState state_;
  bool on_twins_;
  std::uint64_t first_node_;  ///< Of the step.
  mutable std::mutex mutex_;
  Facts facts_;
  /// A weak reference keeps a storage's address from being used again.
  std::map<c10::weak_intrusive_ptr<c10::StorageImpl>, Facts> uncounted_;
  std::atomic<bool> has_uncounted_ = false;
  std::set<int> quantizing_;
};

}  // namespace ttrace
