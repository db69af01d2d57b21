#include "ttrace/op_observer.h"

#include <c10/core/AutogradState.h>

#include <array>
#include <atomic>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "ttrace/collector.h"

namespace ttrace {
namespace {

// torch takes plain functions as callbacks, so they find their observer here.
std::atomic<OpObserver*> active_observer = nullptr;

struct OpenOp : at::ObserverContext {
  std::shared_ptr<void> token;
  OpObserver::After after;
};

void end_op(const at::RecordFunction& function, at::ObserverContext* context) {
  const auto* open = dynamic_cast<OpenOp*>(context);
  if (open == nullptr || !open->after || active_observer.load() == nullptr) return;
  const at::DisableRecordFunctionGuard unobserved;
  open->after(function.outputs());
}

template <typename Class>
c10::intrusive_ptr<Class> find_object(c10::ArrayRef<const c10::IValue> values) {
  for (const c10::IValue& value : values) {
    if (value.isCustomClass() &&
        value.type() == c10::getCustomClassType<c10::intrusive_ptr<Class>>()) {
      return value.toCustomClass<Class>();
    }
  }
  return {};
}

}  // namespace

std::unique_ptr<at::ObserverContext> OpObserver::begin_op(const at::RecordFunction& function) {
  OpObserver* observer = active_observer;
  Op op{.name = function.name(), .arguments = function.inputs(), .function = &function};
  // Skip a backend's own record of a collective, which ends on another thread, and the engine's.
  const bool is_op = op.is_function() ? op.name.find(':') == std::string_view::npos
                                      : !op.name.starts_with("autograd::");
  if (observer == nullptr || !is_op || function.isAsync() || function.isNcclMeta()) return nullptr;
  auto context = std::make_unique<OpenOp>();
  {
    const std::scoped_lock lock(observer->mutex_);
    std::weak_ptr<void>& open = observer->open_ops_[std::this_thread::get_id()];
    op.outermost = open.expired();
    if (op.outermost && !op.is_function()) open = context->token = std::make_shared<char>();
  }
  const at::DisableRecordFunctionGuard unobserved;
  context->after = observer->before_(op);
  return context;
}

OpObserver::OpObserver(Before before)
    : before_(std::move(before)), outer_(active_observer.exchange(this)) {
  if (outer_ != nullptr) return;
  handle_ = at::addThreadLocalCallback(at::RecordFunctionCallback(begin_op, end_op)
                                           .needsInputs(true)
                                           .needsOutputs(true)
                                           .scopes({at::RecordScope::FUNCTION}));
}

OpObserver::~OpObserver() {
  active_observer = outer_;
  if (outer_ == nullptr) at::removeCallback(handle_);
}

/// Unlike `no_grad`, it turns forward AD off too.
bool is_in_custom_function() {
  const auto& state = c10::AutogradState::get_tls_state();
  return !state.get_fw_grad_mode() && !state.get_inference_mode();
}

std::vector<at::Tensor> tensors_in(std::span<const c10::IValue> values) {
  std::vector<at::Tensor> found;
  for (const c10::IValue& value : values) {
    if (value.isTensor() && value.toTensor().defined()) found.push_back(value.toTensor());
    if (value.isList()) std::ranges::move(tensors_in(value.toListRef()), std::back_inserter(found));
  }
  return found;
}

std::string describe_collective(const OpObserver::Op& op) {
  std::string_view name = op.name.substr(op.name.rfind(':') + 1);
  if (name.starts_with('_')) name.remove_prefix(1);
  if (name.ends_with('_')) name.remove_suffix(1);
  std::string text(name);
  if (const auto reduce = find_object<c10d::ReduceOp>(op.arguments)) {
    constexpr std::array kNames = {"sum", "mean", "product", "min", "max"};
    if (reduce->op_ < kNames.size()) text += std::string(" (") + kNames.at(reduce->op_) + ")";
  }
  if (const auto tensors = tensors_in(op.arguments); !tensors.empty()) {
    if (const auto dtype = dtype_of(tensors.front().scalar_type())) {
      text.append(" of ").append(to_string(*dtype));
    }
  }
  if (const auto group = find_object<c10d::ProcessGroup>(op.arguments)) {
    text += " over " + std::to_string(group->getSize()) + " ranks";
    if (const auto& label = group->getGroupDesc(); label != "undefined") text += " (" + label + ")";
  }
  return text;
}

}  // namespace ttrace
