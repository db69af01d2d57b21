#pragma once

#include <atomic>
#include <set>

#include "ttrace/alter.h"
#include "ttrace/call_log.h"
#include "ttrace/op_observer.h"

namespace ttrace {

/// The innermost line of the user's code on this thread, as "file:line". It may take the GIL.
using SourceLine = std::function<std::string()>;

/// What the taps of one step share. All that it refers to outlives them.
struct StepState {
  int step = 0;
  CallLog& log;
  Collector* collector = nullptr;  ///< Null in a step that is not stored.
  const Alterations& alterations;
  const Unwrap& unwrap;
  const SourceLine& source_line;

  [[nodiscard]] Record record_of(const CallLog::Entry& entry, Role role, std::string path) const {
    const Call& call = entry.call;
    return {.id = {step, call.module, call.index, role, std::move(path), call.recomputed},
            .call_row = entry.row};
  }
};

/// Records what a module's inputs and outputs do not show: top-k choices, dropout masks, random
/// draws, and casts to a lower precision. Thread-safe.
class MarkTaps {
 public:
  explicit MarkTaps(const StepState& state) : state_(state) {}

  OpObserver::After before(const OpObserver::Op& op);

  /// Whether the call's own code has cast to FP8.
  [[nodiscard]] bool quantizes(int row) const;
  [[nodiscard]] std::map<std::string, std::string> facts() const;

 private:
  void note_cast(const at::Tensor& target, const at::Tensor& source);
  void add_fact(const std::string& key, const std::string& module);
  OpObserver::After record_choice(const OpObserver::Op& op, const CallLog::Entry& parent);
  OpObserver::After record_dropout(const at::Tensor& input, const CallLog::Entry& parent);

  StepState state_;
  mutable std::mutex mutex_;
  std::map<std::string, std::string> facts_;
  std::set<int> quantizing_;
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
