#pragma once

#include <deque>
#include <functional>
#include <map>
#include <vector>

#include "graph/shard.h"
#include "ttrace/rules.h"
#include "ttrace/run_info.h"

namespace ttrace {

/// All that a run stored under one id.
struct Tensor {
  TensorId id;
  std::vector<Shard> shards;  ///< By stage and rank.
  std::vector<Shard> recomputed;
  int call = -1;
  std::uint32_t index = UINT32_MAX;  ///< In `RunGraph::tensors`, if it is listed there.

  [[nodiscard]] DType dtype() const { return shards.front().record->dtype; }
  /// The dtype that the job sees. In exact mode, `dtype` is that of the twin.
  [[nodiscard]] DType real_dtype() const { return shards.front().record->real_dtype(); }
  /// The coarsest dtype that the stored values of a shard may have been rounded to.
  [[nodiscard]] DType rounded_to() const;
  /// The same for what is compared, which in a sketch may have been rounded further.
  [[nodiscard]] DType compared_in() const {
    return coarser(rounded_to(), shards.front().record->sketch.rounded);
  }
  /// The coarsest of its shards' values of one field.
  [[nodiscard]] DType coarsest(DType TwinDTypes::* field) const;
  [[nodiscard]] const Shape& shard_shape() const { return shards.front().record->shape; }
  /// Whether some shard is stored as a sketch.
  [[nodiscard]] bool is_sketched() const;
  /// Why some shard was not captured; empty if all were.
  [[nodiscard]] std::string missing() const;
  [[nodiscard]] std::vector<int> ranks() const;
  /// The ranks that hold some of this tensor, and no shard of the other.
  [[nodiscard]] std::set<int> ranks_without(const Tensor& other) const;
};

/// A call of the unsharded model.
struct CallNode {
  std::string module;
  int index = 0;
  int parent = -1;
  std::vector<int> children;
  std::vector<const Tensor*> tensors;
  /// How many leaf calls had ended when this one began, and when it ended.
  int depth_before = 0;
  int depth_after = 0;
};

/// One step of one run as the unsharded model would have it: pipeline stages joined,
/// recomputations tied to their first pass, and names made global.
class RunGraph {
 public:
  /// A candidate is given its reference, whose names and call counts it adopts. `held` has the
  /// values of a live check.
  explicit RunGraph(std::vector<TraceFile> files, const RunGraph* reference = nullptr,
                    const Rules& rules = {}, HeldValues* held = nullptr);
  RunGraph(RunGraph&&) = default;

  /// The same run with other tensors, of these calls, as this step.
  [[nodiscard]] RunGraph rebuilt(std::vector<CallNode> calls, std::deque<Tensor> tensors,
                                 int step) &&;

  [[nodiscard]] const std::vector<TraceFile>& files() const { return files_; }
  [[nodiscard]] const RunInfo& info() const { return info_; }
  [[nodiscard]] int step() const { return step_; }
  [[nodiscard]] int stages() const { return stages_; }
  [[nodiscard]] std::uint64_t digest() const;
  [[nodiscard]] bool has_sketches() const;
  [[nodiscard]] std::vector<int> ranks() const;
  /// A rank's place in the mesh.
  [[nodiscard]] const std::vector<Coordinate>& axes(int rank) const {
    return files_.at(static_cast<std::size_t>(rank)).header().axes;
  }
  [[nodiscard]] NameRole axis_role(const Coordinate& at) const {
    return info_.role_of(NameOf::axis, at.axis);
  }

  /// The coarsest real dtype of the forward pass, or of the whole step, FP8 aside.
  [[nodiscard]] DType coarsest_dtype(bool with_backward) const {
    return with_backward ? step_dtype_ : forward_dtype_;
  }
  /// The coarsest dtype that the model as a whole computes in, and not just a few of its modules.
  [[nodiscard]] DType prevailing_dtype(bool with_backward) const;
  /// The coarsest dtype that at least half of the weight matrices' elements have.
  [[nodiscard]] DType weight_dtype() const { return weight_dtype_; }
  [[nodiscard]] bool casts_to(DType dtype, bool with_backward) const {
    return info_.casts.contains(dtype) || (with_backward && info_.backward_casts.contains(dtype));
  }
  [[nodiscard]] bool uses_fp8() const {
    return casts_to(DType::e4m3, true) || casts_to(DType::e5m2, true);
  }

  /// Whether it does in a good part of the model, and not just in a few of its modules.
  [[nodiscard]] bool prevails_in_fp8() const { return prevails_in_fp8_; }

  /// In the order of entry.
  [[nodiscard]] const std::vector<CallNode>& calls() const { return calls_; }
  [[nodiscard]] const CallNode& call(int index) const {
    return calls_.at(static_cast<std::size_t>(index));
  }
  [[nodiscard]] const CallNode* find_call(const std::string& module, int index) const;
  /// The module of a call; the root for -1.
  [[nodiscard]] std::string module_of(int index) const {
    return index < 0 ? "" : call(index).module;
  }
  /// The call whose own code made an activation; -1 for the code around the model.
  [[nodiscard]] int producer_of(const Tensor& tensor) const;
  /// A table of positions or angles is made from integers alone, and no gradient comes back to it.
  /// So the rest of the model's round-off never reaches it.
  [[nodiscard]] bool is_table(const Tensor& tensor) const;
  /// The modules that have a weight, and all their ancestors.
  [[nodiscard]] std::set<std::string> modules_with_weights() const;

  /// Weights, the forward pass, the backward pass, gradients, the optimizer: in execution order.
  [[nodiscard]] const std::vector<const Tensor*>& tensors() const { return order_; }
  /// Those, and the ones that only checks read, in no order.
  [[nodiscard]] const std::deque<Tensor>& all_tensors() const { return storage_; }
  [[nodiscard]] const Tensor* find(const TensorId& id) const;
  /// Another role of the same parameter.
  [[nodiscard]] const Tensor* find(TensorId id, Role role) const;
  /// The optimizer's state of a parameter that has this meaning. `role` is `state` or
  /// `start_state`.
  [[nodiscard]] const Tensor* find_state(TensorId id, NameRole meaning,
                                         Role role = Role::state) const;

  [[nodiscard]] bool is_expert(const TensorId& id) const { return info_.is_expert(id.module); }

 private:
  class Builder;

  /// Ties the tensors to their calls, and lists them in execution order.
  void sort(const std::vector<Tensor*>& tensors);
  int walk(int index, int depth, std::vector<std::pair<int, bool>>& events);

  std::vector<TraceFile> files_;
  RunInfo info_;
  int step_ = 0;
  int stages_ = 1;
  DType forward_dtype_ = DType::f64;
  DType step_dtype_ = DType::f64;
  DType weight_dtype_ = DType::f64;
  DType product_dtype_ = DType::f64;  ///< The same, by the results of their modules too.
  bool prevails_in_fp8_ = false;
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

/// Whether a module is `outer`, or lies inside it.
[[nodiscard]] inline bool is_within(const std::string& module, const std::string& outer) {
  return outer.empty() || (module + ".").starts_with(outer + ".");
}

/// The id of the parameter's value, for any tensor that belongs to a parameter.
[[nodiscard]] TensorId weight_of(TensorId id);

[[nodiscard]] inline std::string parameter_name(const TensorId& id) {
  return join_name(id.module, weight_of(id).path);
}

/// The id of the activation that a gradient belongs to. An activation's own id stays.
[[nodiscard]] inline TensorId activation_of(TensorId id) {
  if (is_backward(id.role)) id.role = id.role == Role::input_grad ? Role::input : Role::output;
  return id;
}

}  // namespace ttrace
