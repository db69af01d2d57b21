#include "graph/run_graph.h"

#include <algorithm>
#include <numeric>

namespace ttrace {

std::string Tensor::missing() const {
  for (const Shard& shard : shards) {
    if (!shard.record->missing.empty()) return shard.record->missing;
  }
  return {};
}

bool Tensor::is_sketched() const {
  return std::ranges::any_of(shards, [](const Shard& shard) { return bool{shard.record->sketch}; });
}

DType Tensor::rounded_to() const {
  return dtype() == DType::f64 ? finer(real_dtype(), coarsest(&TwinDTypes::precision)) : dtype();
}

DType Tensor::coarsest(DType TwinDTypes::* field) const {
  DType found = DType::f64;
  for (const Shard& shard : shards) {
    if (shard.record->twin.*field != found) found = coarser(found, shard.record->twin.*field);
  }
  return found;
}

std::vector<int> Tensor::ranks() const {
  std::set<int> all;
  for (const Shard& shard : shards) all.insert(shard.rank);
  return {all.begin(), all.end()};
}

std::set<int> Tensor::ranks_without(const Tensor& other) const {
  std::set<int> holders;
  for (const Shard& shard : shards) {
    if (shard.record->range.size() > 0) holders.insert(shard.rank);
  }
  for (const Shard& shard : other.shards) holders.erase(shard.rank);
  return holders;
}

std::uint64_t RunGraph::digest() const {
  std::vector<std::uint64_t> digests;
  for (const TraceFile& file : files_) digests.push_back(file.digest());
  return checksum(std::as_bytes(std::span(digests)));
}

bool RunGraph::has_sketches() const { return std::ranges::any_of(order_, &Tensor::is_sketched); }

std::vector<int> RunGraph::ranks() const {
  std::vector<int> all(files_.size());
  std::iota(all.begin(), all.end(), 0);
  return all;
}

const CallNode* RunGraph::find_call(const std::string& module, int index) const {
  const auto found = call_index_.find({module, index});
  return found == call_index_.end() ? nullptr : &call(found->second);
}

/// A pseudo-module, such as a top-k, has no code of its own: the module around it made its tensors.
int RunGraph::producer_of(const Tensor& tensor) const {
  const bool own = leaves_call(tensor.id.role) && !is_pseudo_module(tensor.id.module);
  return own ? tensor.call : call(tensor.call).parent;
}

bool RunGraph::is_table(const Tensor& tensor) const {
  if (tensor.id.role != Role::output || tensor.call < 0) return false;
  const CallNode& node = call(tensor.call);
  const auto brings_error = [](const Tensor* other) {
    return is_backward(other->id.role) ||
           (other->id.role == Role::input && is_floating(other->dtype()));
  };
  const auto is_own_weight = [&](const Tensor* other) {
    return other->id.role == Role::weight && other->id.module == node.module;
  };
  return node.children.empty() && node.parent >= 0 &&
         std::ranges::none_of(node.tensors, brings_error) &&
         std::ranges::none_of(order_, is_own_weight);
}

std::set<std::string> RunGraph::modules_with_weights() const {
  std::set<std::string> modules;
  for (const Tensor* tensor : order_) {
    if (tensor->id.role != Role::weight) continue;
    for (std::string name = tensor->id.module; modules.insert(name).second;) {
      if (const auto dot = name.rfind('.'); dot != std::string::npos) name.resize(dot);
    }
  }
  return modules;
}

const Tensor* RunGraph::find(const TensorId& id) const {
  const auto found = tensors_.find(id);
  return found == tensors_.end() ? nullptr : found->second;
}

const Tensor* RunGraph::find(TensorId id, Role role) const {
  id = weight_of(std::move(id));
  id.role = role;
  return find(id);
}

const Tensor* RunGraph::find_state(TensorId id, NameRole meaning, Role role) const {
  const std::string parameter = weight_of(id).path;
  id.role = role;
  for (const std::string& key : info_.state_keys(meaning)) {
    id.path = join_name(parameter, key);
    if (const Tensor* found = find(id)) return found;
  }
  return nullptr;
}

DType RunGraph::prevailing_dtype(bool with_backward) const {
  DType dtype = product_dtype_;
  for (const DType inner : info_.matmul_dtypes) {
    if (inner == DType::tf32 || !info_.has_partial_autocast) dtype = coarser(dtype, inner);
  }
  return with_backward ? coarser(dtype, info_.backward_dtype.value_or(dtype)) : dtype;
}

TensorId weight_of(TensorId id) {
  const bool has_key = id.role == Role::state || id.role == Role::start_state;
  id.path = id.path.substr(0, has_key ? id.path.find('.') : std::string::npos);
  id.role = Role::weight;
  return id;
}

}  // namespace ttrace
