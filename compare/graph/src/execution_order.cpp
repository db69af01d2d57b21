#include <ranges>

#include "graph/run_graph.h"

namespace ttrace {

/// Appends a call's events, and returns the depth after it.
int RunGraph::walk(int index, int depth, std::vector<std::pair<int, bool>>& events) {
  CallNode& node = calls_[static_cast<std::size_t>(index)];
  node.depth_before = depth;
  events.emplace_back(index, true);
  for (const int child : node.children) depth = walk(child, depth, events);
  events.emplace_back(index, false);
  return node.depth_after = depth + (node.children.empty() ? 1 : 0);
}

void RunGraph::sort(const std::vector<Tensor*>& tensors) {
  for (const Tensor* tensor : tensors) {
    if (tensor->call >= 0) calls_[static_cast<std::size_t>(tensor->call)].tensors.push_back(tensor);
  }
  std::vector<std::pair<int, bool>> events;
  for (int index = 0, depth = 0; index < std::ssize(calls_); ++index) {
    if (call(index).parent < 0) depth = walk(index, depth, events);
  }

  // Parameters go in the order in which their modules ran, and those of no call go last.
  std::map<std::string, std::size_t> began;
  for (const auto& [index, entering] : events) began.try_emplace(call(index).module, began.size());
  std::vector<std::vector<const Tensor*>> by_module(began.size() + 1);
  for (const Tensor* tensor : tensors) {
    if (tensor->call >= 0) continue;
    const auto found = began.find(tensor->id.module);
    by_module[found != began.end() ? found->second : began.size()].push_back(tensor);
  }
  const auto parameters = by_module | std::views::join;
  const auto append = [&](auto listed, Role role) {
    for (const Tensor* tensor : listed) {
      if (tensor->id.role == role) order_.push_back(tensor);
    }
  };
  for (const Role role : {Role::weight, Role::buffer}) append(parameters, role);
  for (const auto& [index, entering] : events)
    append(std::span(call(index).tensors), entering ? Role::input : Role::output);
  for (const auto& [index, entering] : events | std::views::reverse)
    append(std::span(call(index).tensors), entering ? Role::input_grad : Role::output_grad);
  for (const Role role : {Role::grad_norm, Role::gradient, Role::state, Role::update, Role::master})
    append(parameters, role);
  std::uint32_t index = 0;
  for (const Tensor* tensor : order_) tensors_.at(tensor->id)->index = index++;
}

RunGraph RunGraph::rebuilt(std::vector<CallNode> calls, std::deque<Tensor> tensors, int step) && {
  step_ = step;
  call_index_.clear();
  tensors_.clear();
  order_.clear();
  calls_ = std::move(calls);
  storage_ = std::move(tensors);
  for (CallNode& node : calls_) {
    node.tensors.clear();
    call_index_.try_emplace({node.module, node.index}, static_cast<int>(&node - calls_.data()));
  }
  std::vector<Tensor*> kept;
  for (Tensor& tensor : storage_) {
    tensor.id.step = step;
    tensor.index = UINT32_MAX;
    // They may come from another graph of the same files.
    for (auto* shards : {&tensor.shards, &tensor.recomputed}) {
      for (Shard& shard : *shards) shard.file = &files_.at(shard.file->header().rank);
    }
    if (!tensor.shards.empty() && tensors_.emplace(tensor.id, &tensor).second)
      kept.push_back(&tensor);
  }
  sort(kept);
  return std::move(*this);
}

}  // namespace ttrace
