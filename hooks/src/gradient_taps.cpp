#include "ttrace/gradient_taps.h"

#include <ATen/SequenceNumber.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/autograd/utils/lambda_post_hook.h>

#include <unordered_set>

#include "ttrace/alter.h"

namespace ttrace {
namespace {

namespace autograd = torch::autograd;
using autograd::variable_list;

struct PreHook : autograd::FunctionPreHook {
  std::size_t slot = 0;
  std::function<void(at::Tensor&)> function;

  variable_list operator()(const variable_list& incoming) override {
    variable_list gradients = incoming;
    if (gradients.at(slot).defined()) function(gradients[slot]);
    return gradients;
  }
};

/// Whether the node was made since `first_node`. `AccumulateGrad` nodes all have the highest
/// number. Sequence numbers are per thread, and a GPU recomputes on one of autograd's threads.
bool is_new(const autograd::Node* node, std::uint64_t first_node) {
  if (node == nullptr || node->sequence_nr() == UINT64_MAX) return false;
  if (autograd::get_current_graph_task_id() != -1 &&
      node->thread_id() != at::RecordFunction::currentThreadId()) {
    return false;
  }
  return node->sequence_nr() >= first_node;
}

}  // namespace

/// Sums the gradients from a known number of nodes, which may run on different threads.
class GradientTaps::Tap {
 public:
  Tap(Watch watch, const Unwrap& unwrap) : watch_(std::move(watch)), unwrap_(unwrap) {}

  void expect_one_more() { ++expected_; }

  /// With a substitute, the first node passes it on as its gradient, and the others pass zeros.
  void receive(at::Tensor& gradient) {
    const LocalTensor local = gradient.defined() ? to_local(gradient, unwrap_) : LocalTensor{};
    const std::scoped_lock lock(mutex_);
    if (local.tensor.defined()) {
      const bool first = !sum_.tensor.defined();
      add(local);
      if (first && watch_.substitute) substitute_ = watch_.substitute(local.tensor);
      if (substitute_.defined()) {
        gradient = with_values(gradient, first ? substitute_ : at::Tensor(), unwrap_);
      }
    }
    if (++received_ >= expected_) finish();
  }

  /// Uses the gradient of a view's base, if autograd bypassed the view's own node.
  void receive_from_base(const at::Tensor& gradient, const Shape& shape) {
    LocalTensor local = to_local(gradient, unwrap_);
    const UnobservedGuard unobserved;
    const std::scoped_lock lock(mutex_);
    if (std::exchange(delivered_, false)) return;
    local.tensor = local.tensor.reshape(shape);
    watch_.deliver(local, {});
  }

  void flush() {
    const std::scoped_lock lock(mutex_);
    finish();
  }

 private:
  /// A failure, such as running out of memory, must not end the job's backward pass.
  void add(const LocalTensor& part) try {
    if (!sum_.tensor.defined()) {
      dtype_ = part.tensor.scalar_type();
      sum_ = part;
      if (expected_ == 1) return;
      // The engine accumulates into the first part in place.
      const UnobservedGuard unobserved;
      sum_.tensor = part.tensor.to(c10::promoteTypes(dtype_, at::kFloat), false, true);
    } else if (part.layout == sum_.layout && part.tensor.sizes() == sum_.tensor.sizes()) {
      const UnobservedGuard unobserved;
      const bool sparse = sum_.tensor.layout() != at::kStrided;
      sum_.tensor = sparse ? part.tensor.add(sum_.tensor) : sum_.tensor.add(part.tensor);
    } else {
      failed_ = true;
    }
  } catch (const c10::Error&) {
    failed_ = true;
  }

  void finish() {
    received_ = 0;
    if (!sum_.tensor.defined()) return;
    LocalTensor sum = std::exchange(sum_, {});
    try {
      if (sum.tensor.scalar_type() != dtype_) {
        const UnobservedGuard unobserved;
        sum.tensor = sum.tensor.to(dtype_);
      }
    } catch (const c10::Error&) {
      failed_ = true;
    }
    delivered_ = true;
    watch_.deliver(std::exchange(failed_, false) ? LocalTensor{} : sum,
                   std::exchange(substitute_, {}));
  }

  Watch watch_;
  Unwrap unwrap_;
  std::mutex mutex_;
  int expected_ = 0;
  int received_ = 0;
  bool failed_ = false;
  bool delivered_ = false;
  at::ScalarType dtype_ = at::kFloat;
  LocalTensor sum_;
  at::Tensor substitute_;
};

std::uint64_t next_sequence_nr() { return at::sequence_number::peek(); }

autograd::Edge gradient_edge(const at::Tensor& tensor) {
  const bool tracked = c10::GradMode::is_enabled() && tensor.requires_grad();
  return tracked ? autograd::impl::gradient_edge(tensor) : autograd::Edge();
}

bool made_since(const at::Tensor& tensor, std::uint64_t first_node) {
  return c10::GradMode::is_enabled() && is_new(tensor.grad_fn().get(), first_node);
}

void before_node(const at::Tensor& tensor, std::function<void(at::Tensor&)> function) {
  auto hook = std::make_unique<PreHook>();
  hook->slot = static_cast<std::size_t>(tensor.output_nr());
  hook->function = std::move(function);
  tensor.grad_fn()->add_pre_hook(std::move(hook));
}

std::shared_ptr<GradientTaps::Tap> GradientTaps::add_tap(Watch watch) {
  const std::scoped_lock lock(mutex_);
  return taps_.emplace_back(std::make_shared<Tap>(std::move(watch), unwrap_));
}

void GradientTaps::watch_output(const at::Tensor& output, std::uint64_t first_node, Watch watch) {
  const auto tap = add_tap(std::move(watch));
  tap->expect_one_more();
  before_node(output, [weak = std::weak_ptr(tap)](at::Tensor& gradient) {
    if (const auto alive = weak.lock()) alive->receive(gradient);
  });

  // When the caller changes a view in place, autograd goes straight to the base's node.
  if (!output.is_view() || output.key_set().has(c10::DispatchKey::Python)) return;
  const at::Tensor base(output._base());
  const auto is_dense = [](const at::Tensor& tensor) {
    return tensor.layout() == at::kStrided && !tensor.is_nested() && tensor.is_contiguous();
  };
  if (made_since(base, first_node) && base.numel() == output.numel() && is_dense(base) &&
      is_dense(output)) {
    before_node(base, [weak = std::weak_ptr(tap),
                       shape = output.sizes().vec()](const at::Tensor& gradient) {
      if (const auto alive = weak.lock()) alive->receive_from_base(gradient, shape);
    });
  }
}

void GradientTaps::watch_inputs(std::span<const Input> inputs, std::span<const at::Tensor> outputs,
                                std::uint64_t first_node) {
  std::vector<std::shared_ptr<Tap>> taps(inputs.size());
  std::vector<autograd::Node*> waiting;
  std::unordered_set<autograd::Node*> seen;
  const auto visit = [&](autograd::Node* node) {
    if (is_new(node, first_node) && seen.insert(node).second) waiting.push_back(node);
  };
  for (const at::Tensor& output : outputs) visit(output.grad_fn().get());

  while (!waiting.empty()) {
    autograd::Node* node = waiting.back();
    waiting.pop_back();
    for (std::size_t slot = 0; slot < node->num_outputs(); ++slot) {
      const autograd::Edge& edge = node->next_edge(slot);
      if (!edge.is_valid()) continue;
      bool feeds_input = false;
      for (std::size_t i = 0; i < inputs.size(); ++i) {
        if (inputs[i].edge != edge) continue;
        feeds_input = true;
        if (!taps[i]) taps[i] = add_tap(inputs[i].watch);
        taps[i]->expect_one_more();
        auto hook = [weak = std::weak_ptr(taps[i]), slot](variable_list sent,
                                                          const variable_list&) {
          if (const auto alive = weak.lock()) alive->receive(sent.at(slot));
          return sent;
        };
        node->add_post_hook(std::make_unique<autograd::utils::LambdaPostHook>(std::move(hook)));
      }
      if (!feeds_input) visit(edge.function.get());
    }
  }
}

void GradientTaps::flush() {
  const std::scoped_lock lock(mutex_);
  for (const auto& tap : taps_) tap->flush();
}

void GradientTaps::close() {
  std::vector<std::shared_ptr<Tap>> taps;
  const std::scoped_lock lock(mutex_);
  taps.swap(taps_);
}

}  // namespace ttrace
