#pragma once

#include <atomic>
#include <set>

#include "ttrace/step_state.h"

namespace ttrace {

/// Records what a module's inputs and outputs do not show: top-k choices, dropout masks, random
/// draws and kinks. Thread-safe.
class MarkTaps {
 public:
  MarkTaps(const StepState& state, bool without_dropout)
      : state_(state), without_dropout_(without_dropout) {}

  OpObserver::After before(const OpObserver::Op& op);

  [[nodiscard]] std::map<std::string, std::string> facts() const;

 private:
  void note_kink(const OpObserver::Op& op);
  void note_coarse_sum(const OpObserver::Op& op);
  void note_outside_model(const OpObserver::Op& op);
  void add_fact(const std::string& key, const std::string& module);
  OpObserver::After record_choice(const OpObserver::Op& op, const CallLog::Entry& parent);
  OpObserver::After record_dropout(const at::Tensor& input, const CallLog::Entry& parent);

  StepState state_;
  bool without_dropout_;
  mutable std::mutex mutex_;
  std::map<std::string, std::string> facts_;
  std::atomic<bool> tf32_ = false;
};

/// Records every op of some modules' own code with its tensors, forward and backward. Code
/// outside the model, such as the loss, counts as the root's. Thread-safe.
class OpTaps {
 public:
  OpTaps(const StepState& state, std::set<std::string> modules)
      : state_(state), modules_(std::move(modules)) {}

  OpObserver::After before(const OpObserver::Op& op);
  /// Records the line from which one of the modules is about to call a child.
  void note_call(const std::string& child);

 private:
  struct Origin {
    CallLog::Entry call;
    std::string line;
  };

  [[nodiscard]] std::optional<Origin> forward_origin(const OpObserver::Op& op) const;
  [[nodiscard]] std::optional<Origin> backward_origin() const;
  OpObserver::After record(const OpObserver::Op& op, const Origin& origin, bool backward);

  StepState state_;
  std::set<std::string> modules_;
  mutable std::mutex mutex_;
  std::map<std::pair<std::uint64_t, std::uint64_t>, Origin> origins_;  ///< By thread and node.
};

}  // namespace ttrace
