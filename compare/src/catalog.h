#pragma once

#include <deque>
#include <functional>
#include <map>
#include <vector>

#include "shard.h"
#include "ttrace/rules.h"

namespace ttrace {

/// All that a run stored under one id.
struct Tensor {
  TensorId id;
  std::vector<Shard> shards;  ///< By stage and rank.
  std::vector<Shard> recomputed;
  int call = -1;

  [[nodiscard]] DType dtype() const { return shards.front().record->dtype; }
  /// Why some shard has no values, or nothing.
  [[nodiscard]] std::string missing() const;
};

/// A call of the unsharded model.
struct CallNode {
  std::string module;
  int index = 0;
  int parent = -1;
  std::vector<int> children;
  std::vector<const Tensor*> tensors;
  /// Leaf calls that had ended when this one began, and when it ended.
  int depth_before = 0;
  int depth_after = 0;
};

/// One step of one run as the unsharded model would have it: pipeline stages joined,
/// recomputations tied to their first pass, and names made global.
class Catalog {
 public:
  /// A candidate is given its reference, whose names and call counts it adopts.
  explicit Catalog(std::vector<TraceFile> files, const Catalog* reference = nullptr,
                   const Rules& rules = {});
  Catalog(const Catalog&) = delete;
  Catalog& operator=(const Catalog&) = delete;

  [[nodiscard]] const std::vector<TraceFile>& files() const { return files_; }
  [[nodiscard]] int step() const { return files_.front().header().step; }
  [[nodiscard]] int stages() const { return stages_; }
  [[nodiscard]] const std::vector<CallNode>& calls() const { return calls_; }
  [[nodiscard]] const CallNode& call(int index) const {
    return calls_.at(static_cast<std::size_t>(index));
  }
  /// Weights, the forward pass, the backward pass, gradients, the optimizer: in execution order.
  [[nodiscard]] const std::vector<const Tensor*>& tensors() const { return order_; }

  [[nodiscard]] const Tensor* find(const TensorId& id) const;
  /// Another role of the same parameter.
  [[nodiscard]] const Tensor* find(TensorId id, Role role) const;
  [[nodiscard]] const CallNode* find_call(const std::string& module, int index) const;
  /// The module of a call; the root for -1.
  [[nodiscard]] std::string module_of(int index) const {
    return index < 0 ? "" : call(index).module;
  }
  /// The first rank's value of a fact that has one.
  [[nodiscard]] std::string fact(const std::string& key) const;
  [[nodiscard]] std::uint64_t digest() const;

 private:
  class Builder;

  std::vector<TraceFile> files_;
  std::map<std::string, std::string> facts_;
  int stages_ = 1;
  std::vector<CallNode> calls_;
  std::map<std::pair<std::string, int>, int> call_index_;
  std::deque<Tensor> storage_;
  std::map<std::reference_wrapper<const TensorId>, Tensor*, std::less<TensorId>> tensors_;
  std::vector<const Tensor*> order_;
};

/// A tensor that leaves a call is that call's work. One that enters it is its caller's.
[[nodiscard]] constexpr bool leaves_call(Role role) {
  return role == Role::output || role == Role::input_grad;
}
/// The call whose own code made an activation; -1 for the code around the model. A mark has none.
[[nodiscard]] inline int author_of(const Catalog& catalog, const Tensor& tensor) {
  return leaves_call(tensor.id.role) && !is_mark(tensor.id.module)
             ? tensor.call
             : catalog.call(tensor.call).parent;
}

/// Whether a tensor belongs to a module that gets chosen tokens, as far as its name tells.
[[nodiscard]] inline bool is_expert(const TensorId& id) {
  return id.module.find("expert") != std::string::npos;
}

/// The id of the parameter's value, for any tensor that belongs to a parameter.
[[nodiscard]] TensorId weight_of(TensorId id);

}  // namespace ttrace
