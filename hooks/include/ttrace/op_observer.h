#pragma once

#include <ATen/record_function.h>

#include <functional>
#include <map>
#include <mutex>
#include <span>
#include <thread>

namespace ttrace {

/// Sees each ATen op, collective and custom autograd function that this thread runs, or that a
/// backward pass started by it runs. It adds no node to the graph and changes no kernel.
/// It must be destroyed on the thread that made it.
class OpObserver {
 public:
  struct Op {
    std::string_view name;  ///< Such as "aten::mm", or a custom function's class.
    c10::ArrayRef<const c10::IValue> arguments;
    bool outermost = false;  ///< No other op is under way on this thread.
    const at::RecordFunction* function = nullptr;

    [[nodiscard]] bool is_function() const { return name.find("::") == std::string_view::npos; }
  };

  using After = std::function<void(std::span<const c10::IValue> results)>;
  /// Called before an op. What it returns, if anything, is called after it.
  using Before = std::function<After(const Op&)>;

  explicit OpObserver(Before before);
  OpObserver(const OpObserver&) = delete;
  OpObserver& operator=(const OpObserver&) = delete;
  ~OpObserver();

 private:
  static std::unique_ptr<at::ObserverContext> begin_op(const at::RecordFunction& function);

  Before before_;
  OpObserver* outer_;  ///< The observer that this one suspends, if any.
  at::CallbackHandle handle_ = 0;
  std::mutex mutex_;
  /// Each thread's outermost op owns a token, which expires when the op returns or throws.
  std::map<std::thread::id, std::weak_ptr<void>> open_ops_;
};

/// Whether this thread is in a custom autograd function's `forward`, whose kernels may be no ops.
[[nodiscard]] bool is_in_custom_function();

/// The tensors among the values, those in lists included.
[[nodiscard]] std::vector<at::Tensor> tensors_in(std::span<const c10::IValue> values);

/// A c10d collective in words: "allreduce (sum) of bfloat16 over 2 ranks".
[[nodiscard]] std::string describe_collective(const OpObserver::Op& op);

}  // namespace ttrace
