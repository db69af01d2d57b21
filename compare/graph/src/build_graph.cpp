

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <set>
#include <utility>

#include "graph/pipeline.h"
#include "graph/run_graph.h"
#include "ttrace/input_file.h"
#include "ttrace/limits.h"

namespace ttrace {

class RunGraph::Builder {
 public:
  Builder(RunGraph& graph, const RunGraph* reference, const Rules& rules, HeldValues* held)
      : graph_(graph),
        reference_(reference),
        rules_(rules),
        held_(held),
        pipeline_(find_pipeline(graph.files_)) {}

  void build() {
    graph_.stages_ = pipeline_.stages;
    count_calls();
    std::vector<std::vector<int>> nodes;
    for (const TraceFile& file : graph_.files_) nodes.emplace_back(file.calls().size(), -1);
    for (int stage = 0; stage < pipeline_.stages; ++stage) {
      for (std::size_t rank = 0; rank < nodes.size(); ++rank)
        add_calls(graph_.files_[rank], stage, nodes[rank]);
    }
    for (std::size_t rank = 0; rank < nodes.size(); ++rank)
      add_records(graph_.files_[rank], nodes[rank]);
    if (pipeline_.stages > 1) drop_unused_copies();
    for (Tensor* tensor : seen_) {
      keep_outer_stages(*tensor);
      tensor->shards.shrink_to_fit();
    }
    std::erase_if(seen_, [&](const Tensor* tensor) {
      return tensor->shards.empty() && graph_.tensors_.erase(tensor->id) > 0;
    });
    graph_.sort(seen_);
    graph_.forward_dtype_ = coarsest_dtype(false);
    graph_.step_dtype_ = coarsest_dtype(true);
    graph_.weight_dtype_ = dtype_of_most_matrices(false);
    graph_.product_dtype_ = dtype_of_most_matrices(true);
    graph_.prevails_in_fp8_ = graph_.uses_fp8() && has_many_fp8_calls();
  }

 private:
  static Error past_limit(const TraceFile& file, std::string_view how, int limit) {
    return damaged_file(file.path(),
                        fmt::format("the calls of its step {} than the limit of {}", how, limit));
  }

  [[nodiscard]] int stage_of(const TraceFile& file, const Call& call) const {
    return pipeline_.stage_of.at({file.header().rank, call.chunk});
  }

  const std::string& global(const std::string& name) {
    auto found = names_.find(name);
    if (found == names_.end()) found = names_.emplace(name, rules_.rename(name)).first;
    return found->second;
  }

  CallNode& node(int index) { return graph_.calls_[static_cast<std::size_t>(index)]; }

  /// Call indices restart in each stage. They go on counting if the reference has as many calls
  /// as all stages together (one dropout for all layers), and not otherwise (a rotary table).
  void count_calls() {
    std::map<std::string, std::map<int, int>> counts;
    for (const TraceFile& file : graph_.files_) {
      for (const Call& call : file.calls()) {
        int& count = counts[global(call.module)][stage_of(file, call)];
        if (!call.recomputed) count = std::max(count, call.index + 1);
      }
    }
    for (auto& [module, by_stage] : counts) {
      int total = 0;
      for (auto& [stage, count] : by_stage) {
        total += std::exchange(count, total);
        if (total > kMaxRows) throw past_limit(graph_.files_.front(), "count higher", kMaxRows);
      }
      if (reference_ != nullptr && reference_->find_call(module, total - 1) != nullptr) {
        first_index_[module] = by_stage;
      }
    }
  }

  void add_calls(const TraceFile& file, int stage, std::vector<int>& nodes) {
    for (std::size_t row = 0; row < nodes.size(); ++row) {
      const Call& call = file.calls()[row];
      if (call.recomputed || is_op(call.module) || stage_of(file, call) != stage) continue;
      const std::string& module = global(call.module);
      const int index = call.index + first_index_[module][stage];
      const auto [entry, added] =
          graph_.call_index_.try_emplace({module, index}, static_cast<int>(graph_.calls_.size()));
      nodes[row] = entry->second;
      if (added) {
        const int parent = call.parent < 0 ? -1 : nodes[static_cast<std::size_t>(call.parent)];
        graph_.calls_.push_back({.module = module, .index = index, .parent = parent});
        if (parent >= 0) node(parent).children.push_back(nodes[row]);
        // Each file is within the limit, but their calls may chain up.
        if (depths_.emplace_back(parent < 0 ? 1 : depths_[parent] + 1) > kMaxCallDepth)
          throw past_limit(file, "nest deeper", kMaxCallDepth);
      }
      stages_of_[nodes[row]].insert(stage);
    }
  }

  /// A tied weight that a later stage knows only by its second name gets its first.
  TensorId parameter_id(TensorId id) {
    const TensorId weight = weight_of(id);
    std::string name = global(join_name(weight.module, weight.path));
    if (reference_ != nullptr && reference_->info().aliases.contains(name))
      name = reference_->info().aliases.at(name);
    const auto dot = name.rfind('.');
    id.module = dot == std::string::npos ? "" : name.substr(0, dot);
    id.path = name.substr(dot + 1) + id.path.substr(weight.path.size());
    return id;
  }

  void add_records(const TraceFile& file, const std::vector<int>& nodes) {
    const int rank = file.header().rank;
    const auto first_rows = first_passes(file);
    int norms = 0;
    for (const RecordView& record : file.records()) {
      Shard shard{&record, &file, held_,
                  rank,    0,     pipeline_.stage_rank_of[static_cast<std::size_t>(rank)]};
      TensorId id = record.id;
      id.recomputed = false;
      int call = -1;
      if (is_activation(id.role)) {
        const int row = first_rows[static_cast<std::size_t>(record.call_row)];
        if (row < 0 || is_op(id.module)) continue;
        const Call& first = file.calls()[static_cast<std::size_t>(row)];
        call = nodes[static_cast<std::size_t>(row)];
        shard.stage = stage_of(file, first);
        shard.microbatch = first.microbatch;
        id.module = node(call).module;
        id.call = node(call).index;
      } else if (id.role == Role::grad_norm) {
        id.call = norms++;
      } else {
        id = parameter_id(id);
      }
      auto entry = graph_.tensors_.lower_bound(id);
      if (entry == graph_.tensors_.end() || entry->second->id != id) {
        Tensor& added = graph_.storage_.emplace_back(Tensor{.id = id, .call = call});
        entry = graph_.tensors_.emplace_hint(entry, added.id, seen_.emplace_back(&added));
      }
      const bool repeat = record.id.recomputed && !is_backward(id.role);
      (repeat ? entry->second->recomputed : entry->second->shards).push_back(shard);
    }
  }

  /// Each rank of a pipeline may hold the whole model. The copies in stages that neither call a
  /// parameter's module nor get its gradient are no replicas.
  void drop_unused_copies() {
    std::map<int, int> home_of_rank;  // The first of the stages that it runs.
    std::map<int, int> home_of_stage;
    for (const auto& [holder, stage] : pipeline_.stage_of)
      home_of_stage[stage] = home_of_rank.try_emplace(holder.first, stage).first->second;
    for (Tensor* tensor : seen_) {
      if (tensor->call >= 0 || tensor->id.role == Role::grad_norm) continue;
      std::set<int> users;
      if (const Tensor* gradient = graph_.find(tensor->id, Role::gradient)) {
        for (const Shard& shard : gradient->shards) users.insert(home_of_rank[shard.rank]);
      }
      for (auto call = graph_.call_index_.lower_bound({tensor->id.module, 0});
           call != graph_.call_index_.end() && call->first.first == tensor->id.module; ++call) {
        for (const int stage : stages_of_[call->second]) users.insert(home_of_stage[stage]);
      }
      const auto unused = [&](const Shard& shard) {
        return !users.contains(home_of_rank[shard.rank]);
      };
      if (!std::ranges::all_of(tensor->shards, unused)) std::erase_if(tensor->shards, unused);
    }
  }

  /// A container that spans pipeline stages takes its input in its first stage and gives its output
  /// in its last. The unsharded model has no counterpart of what it passes on in between.
  void keep_outer_stages(Tensor& tensor) {
    std::ranges::stable_sort(tensor.shards, {}, &Shard::stage);
    if (tensor.call < 0 || tensor.shards.empty() || node(tensor.call).children.empty()) return;
    const auto& stages = stages_of_[tensor.call];
    const Role role = tensor.id.role;
    int kept = role == Role::input_grad ? *stages.begin() : *stages.rbegin();
    if (role == Role::input) kept = tensor.shards.front().stage;
    const auto inner = [&](const Shard& shard) {
      // Labels and masks are not passed on but loaded again, and each copy counts.
      return shard.stage != kept && (role != Role::input || is_floating(shard.record->dtype));
    };
    std::erase_if(tensor.shards, inner);
    std::erase_if(tensor.recomputed, inner);
  }

  [[nodiscard]] DType coarsest_dtype(bool with_backward) const {
    DType dtype = DType::f64;
    for (const Tensor* tensor : graph_.order_) {
      const Role role = tensor->id.role;
      const bool counts = role == Role::output || role == Role::weight ||
                          (with_backward && (is_backward(role) || role == Role::gradient));
      if (counts && tensor->missing().empty() && size_of(tensor->real_dtype()) > 1)
        dtype = coarser(dtype, tensor->real_dtype());
    }
    const RunInfo& info = graph_.info_;
    for (const DType inner : {DType::tf32, DType::f16, DType::bf16}) {
      if (info.matmul_dtypes.contains(inner) || (with_backward && info.backward_dtype == inner))
        dtype = coarser(dtype, inner);
    }
    return dtype;
  }

  /// With `as_used`, a matrix counts as coarse if its module's result is, and lookups do not count.
  [[nodiscard]] DType dtype_of_most_matrices(bool as_used) const {
    // A copy that the step does not use, such as an average, is no part of the model.
    const auto is_used = [&](const Tensor* weight) {
      return weight->id.role == Role::weight && weight->shard_shape().size() > 1 &&
             (graph_.find_call(weight->id.module, 0) != nullptr ||
              graph_.find(weight->id, Role::gradient) != nullptr);
    };
    const bool any_used = std::ranges::any_of(graph_.order_, is_used);
    std::map<DType, std::int64_t> elements;
    std::int64_t total = 0;
    for (const Tensor* weight : graph_.order_) {
      if (weight->id.role != Role::weight || weight->shard_shape().size() < 2) continue;
      if (any_used && !is_used(weight)) continue;
      DType dtype = weight->real_dtype();
      if (const CallNode* call = as_used ? graph_.find_call(weight->id.module, 0) : nullptr) {
        if (!call->tensors.empty() && !is_floating(call->tensors.front()->dtype())) continue;
        for (const Tensor* tensor : call->tensors) {
          if (tensor->id.role == Role::output) dtype = coarser(dtype, tensor->real_dtype());
        }
      }
      if (size_of(dtype) == 1) continue;
      elements[dtype] += element_count(weight->shard_shape());
      total += element_count(weight->shard_shape());
    }
    std::int64_t coarse = 0;
    for (const DType dtype : {DType::bf16, DType::f16, DType::f32}) {
      coarse += elements[dtype];
      if (total > 0 && 2 * coarse >= total) return dtype;
    }
    return total > 0 ? DType::f64 : graph_.forward_dtype_;
  }

  /// Recipes leave the first and last layers, or all but the MLPs, in a wider dtype.
  [[nodiscard]] bool has_many_fp8_calls() const {
    std::set<std::string> with_matrices;
    for (const Tensor* weight : graph_.order_) {
      if (weight->id.role == Role::weight && weight->shard_shape().size() > 1)
        with_matrices.insert(weight->id.module);
    }
    const auto products = std::ranges::count_if(
        graph_.files_.front().calls(),
        [&](const Call& call) { return with_matrices.contains(rules_.rename(call.module)); });
    return 4 * graph_.info_.fp8_calls.value_or(INFINITY) >=
           std::max(static_cast<double>(products), 1.0);
  }

  RunGraph& graph_;
  const RunGraph* reference_;
  const Rules& rules_;
  HeldValues* held_;
  Pipeline pipeline_;
  std::map<std::string, std::string> names_;
  std::map<std::string, std::map<int, int>> first_index_;
  std::map<int, std::set<int>> stages_of_;
  std::vector<int> depths_;  ///< Of each call.
  std::vector<Tensor*> seen_;
};

RunGraph::RunGraph(std::vector<TraceFile> files, const RunGraph* reference, const Rules& rules,
                   HeldValues* held)
    : files_(std::move(files)), info_(files_), step_(files_.front().header().step) {
  Builder(*this, reference, rules, held).build();
}

}  // namespace ttrace
