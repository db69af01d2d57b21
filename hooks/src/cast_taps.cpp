#include "ttrace/cast_taps.h"

#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/graph_task.h>

#include <algorithm>
#include <array>

#include "ttrace/gradient_taps.h"

namespace ttrace {
namespace {

/// The parameter that the tensor is a cast of, if that cast was made before `first_node`.
at::Tensor source_of_old_cast(const at::Tensor& tensor, std::uint64_t first_node) {
  if (!tensor.defined() || !tensor.requires_grad() || tensor.is_view()) return {};
  const auto& node = tensor.grad_fn();
  if (!node || node->sequence_nr() >= first_node || !node->name().starts_with("ToCopy")) return {};
  const auto* leaf =
      dynamic_cast<const torch::autograd::AccumulateGrad*>(node->next_edge(0).function.get());
  return leaf != nullptr ? leaf->variable : at::Tensor();
}

}  // namespace

CastTaps::CastTaps(const StepState& state, bool on_twins)
    : state_(state), on_twins_(on_twins), first_node_(next_sequence_nr()) {}

OpObserver::After CastTaps::before(const OpObserver::Op& op) {
  if (op.name == "aten::copy_") note_cast(op.arguments[0].toTensor(), op.arguments[1].toTensor());
  note_stale_casts(op);
  OpObserver::After follow = follow_casts(op);
  // Twins hide the ops inside an op, and so the `copy_` of a cast.
  if (!on_twins_ || op.name != "aten::_to_copy") return follow;
  return [this, follow, source = op.arguments[0].toTensor()](std::span<const c10::IValue> results) {
    if (follow) follow(results);
    if (!results.empty()) note_cast(results.front().toTensor(), source);
  };
}

OpObserver::After CastTaps::follow_casts(const OpObserver::Op& op) {
  if (!has_uncounted_) return {};
  // What `copy_` overwrites, it does not read.
  const auto read = op.name == "aten::copy_" ? op.arguments.slice(1) : op.arguments;
  Facts casts = casts_behind(tensors_in(read));
  if (casts.empty()) return {};
  // Past these, values cannot be followed: into a custom kernel, to another rank, or into a sum
  // that the autograd engine makes.
  if (op.is_function() || op.name.find("c10d") != std::string_view::npos ||
      torch::autograd::get_current_graph_task_id() != -1) {
    count(std::move(casts));
    return {};
  }
  return [this, casts = std::move(casts)](std::span<const c10::IValue> results) {
    pass_on(casts, tensors_in(results));
  };
}

void CastTaps::note_cast(const at::Tensor& target, const at::Tensor& source) {
  const auto to = dtype_of(target.scalar_type());
  const auto from = dtype_of(source.scalar_type());
  if (!to || !from || !is_floating(*from) || epsilon(*to) <= epsilon(*from) || source.numel() < 2)
    return;
  const auto call = state_.log.current();
  if (!call && torch::autograd::get_current_graph_task_id() == -1) return;
  const std::string key = (call ? "cast:" : "backward_cast:") + std::string(to_string(*to));
  {
    const std::scoped_lock lock(mutex_);
    if (call && size_of(*to) == 1) quantizing_.insert(call->row);
    if (facts_.contains(key)) return;
  }
  Facts cast = {{key, call && !call->call.module.empty() ? call->call.module : "<model>"}};
  if (is_in_custom_function()) return count(std::move(cast));
  pass_on(cast, {&target, 1});
}

/// Autocast keeps its casts of the weights for as long as its outermost region lasts.
void CastTaps::note_stale_casts(const OpObserver::Op& op) {
  for (const c10::IValue& argument : op.arguments) {
    const at::Tensor weight =
        argument.isTensor() ? source_of_old_cast(argument.toTensor(), first_node_) : at::Tensor();
    const auto call = weight.defined() ? state_.log.current() : std::nullopt;
    if (!call) continue;
    const at::Tensor used = to_local(argument.toTensor(), state_.unwrap).tensor;
    const at::Tensor now = to_local(weight, state_.unwrap).tensor;
    const UnobservedGuard unobserved;
    if (used.sizes() == now.sizes() && !used.equal(now.to(used.options())))
      count({{"stale_cast:" + call->call.module, "1"}});
  }
}

void CastTaps::note_recorded(const at::Tensor& tensor) {
  if (has_uncounted_ && tensor.defined())
    count(casts_behind(std::array{to_local(tensor, state_.unwrap).tensor}));
}

CastTaps::Facts CastTaps::casts_behind(std::span<const at::Tensor> tensors) const {
  Facts casts;
  const std::scoped_lock lock(mutex_);
  for (const at::Tensor& tensor : tensors) {
    if (!tensor.has_storage()) continue;
    const auto found = uncounted_.find(tensor.storage().getWeakStorageImpl());
    if (found != uncounted_.end()) casts.insert(found->second.begin(), found->second.end());
  }
  return casts;
}

void CastTaps::pass_on(const Facts& casts, std::span<const at::Tensor> results) {
  const std::scoped_lock lock(mutex_);
  for (const at::Tensor& result : results) {
    if (result.has_storage())
      uncounted_[result.storage().getWeakStorageImpl()].insert(casts.begin(), casts.end());
  }
  has_uncounted_ = !uncounted_.empty();
}

void CastTaps::count(Facts casts) {
  if (casts.empty()) return;
  const std::scoped_lock lock(mutex_);
  facts_.merge(casts);
  for (auto& [storage, behind] : uncounted_)
    std::erase_if(behind, [&](const auto& cast) { return facts_.contains(cast.first); });
  std::erase_if(uncounted_, [](const auto& entry) { return entry.second.empty(); });
  has_uncounted_ = !uncounted_.empty();
}

bool CastTaps::quantizes(int row) const {
  const std::scoped_lock lock(mutex_);
  const auto is_fp8 = [](const auto& fact) { return fact.first.starts_with("cast:float8"); };
  return quantizing_.contains(row) && std::ranges::any_of(facts_, is_fp8);
}

std::map<std::string, std::string> CastTaps::facts() const {
  const std::scoped_lock lock(mutex_);
  Facts facts = facts_;
  if (std::ranges::any_of(
          facts, [](const auto& fact) { return fact.first.find(":float8") != std::string::npos; }))
    facts["fp8_calls"] = std::to_string(quantizing_.size());
  return facts;
}

}  // namespace ttrace
