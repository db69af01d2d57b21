#pragma once

#include <torch/csrc/autograd/function.h>

#include <functional>
#include <mutex>
#include <span>

#include "ttrace/collector.h"

namespace ttrace {

/// The sequence number that the next autograd node made on this thread will get.
[[nodiscard]] std::uint64_t next_sequence_nr();

/// Where the gradient of a tensor flows. Invalid if it needs none.
[[nodiscard]] torch::autograd::Edge gradient_edge(const at::Tensor& tensor);

/// Whether a node numbered `first_node` or later produced the tensor.
[[nodiscard]] bool made_since(const at::Tensor& tensor, std::uint64_t first_node);

/// Calls `function(gradient)` before the tensor's node runs, and lets it replace the gradient.
void before_node(const at::Tensor& tensor, std::function<void(at::Tensor&)> function);

/// Watches gradients without changing the autograd graph, and so without changing the order of
/// any sum. The hooks live in the graph, and do nothing once this object is gone.
class GradientTaps {
 public:
  struct Watch {
    /// Receives the gradient once for each backward pass, and its substitute, if any.
    /// The gradient is undefined if its parts could not be summed.
    std::function<void(const LocalTensor&, const at::Tensor& substitute)> deliver;
    /// If set, may return values that replace the gradient in the backward pass.
    std::function<at::Tensor(const at::Tensor& like)> substitute;
  };

  struct Input {
    torch::autograd::Edge edge;
    Watch watch;
  };

  explicit GradientTaps(Unwrap unwrap) : unwrap_(std::move(unwrap)) {}

  /// Watches the whole gradient of a call's output.
  void watch_output(const at::Tensor& output, std::uint64_t first_node, Watch watch);

  /// Watches what the call itself sends to each input. A hook on the input would also see its
  /// other consumers, such as a residual branch. So this hooks the call's nodes that feed the
  /// input, and sums on the side.
  void watch_inputs(std::span<const Input> inputs, std::span<const at::Tensor> outputs,
                    std::uint64_t first_node);

  /// Delivers the sums that still wait for a node which never ran.
  void flush();
  /// Disarms the hooks, and frees the sums.
  void close();

 private:
  class Tap;

  std::shared_ptr<Tap> add_tap(Watch watch);

  Unwrap unwrap_;
  std::mutex mutex_;
  std::vector<std::shared_ptr<Tap>> taps_;
};

}  // namespace ttrace
