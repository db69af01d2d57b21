#include "catalog.h"

#include <fmt/format.h>

#include <algorithm>
#include <ranges>
#include <set>
#include <utility>

#include "pipeline.h"
#include "ttrace/input_file.h"
#include "ttrace/limits.h"

namespace ttrace {

class Catalog::Builder {
 public:
  Builder(Catalog& catalog, const Catalog* reference, const Rules& rules)
      : catalog_(catalog),
        reference_(reference),
        rules_(rules),
        pipeline_(find_pipeline(catalog.files_)) {}

  void build() {
    catalog_.stages_ = pipeline_.stages;
    count_calls();
    std::vector<std::vector<int>> nodes;
    for (const TraceFile& file : catalog_.files_) nodes.emplace_back(file.calls().size(), -1);
    for (int stage = 0; stage < pipeline_.stages; ++stage) {
      for (std::size_t rank = 0; rank < nodes.size(); ++rank)
        add_calls(catalog_.files_[rank], stage, nodes[rank]);
    }
    for (std::size_t rank = 0; rank < nodes.size(); ++rank)
      add_records(catalog_.files_[rank], nodes[rank]);
    if (pipeline_.stages > 1) drop_unused_copies();
    for (Tensor* tensor : seen_) {
      keep_outer_stages(*tensor);
      tensor->shards.shrink_to_fit();
    }
    sort();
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

  CallNode& node(int index) { return catalog_.calls_[static_cast<std::size_t>(index)]; }

  /// Call indices restart in each stage. They go on counting if the reference has as many calls
  /// as all stages together (one dropout for all layers), and not otherwise (a rotary table).
  void count_calls() {
    std::map<std::string, std::map<int, int>> counts;
    for (const TraceFile& file : catalog_.files_) {
      for (const Call& call : file.calls()) {
        int& count = counts[global(call.module)][stage_of(file, call)];
        if (!call.recomputed) count = std::max(count, call.index + 1);
      }
    }
    for (auto& [module, by_stage] : counts) {
      int total = 0;
      for (auto& [stage, count] : by_stage) {
        total += std::exchange(count, total);
        if (total > kMostRows) throw past_limit(catalog_.files_.front(), "count higher", kMostRows);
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
      const auto [entry, added] = catalog_.call_index_.try_emplace(
          {module, index}, static_cast<int>(catalog_.calls_.size()));
      nodes[row] = entry->second;
      if (added) {
        const int parent = call.parent < 0 ? -1 : nodes[static_cast<std::size_t>(call.parent)];
        catalog_.calls_.push_back({.module = module, .index = index, .parent = parent});
        (parent < 0 ? outermost_ : node(parent).children).push_back(nodes[row]);
        // Each file is within the limit, but their calls may chain up.
        if (depths_.emplace_back(parent < 0 ? 1 : depths_[parent] + 1) > kDeepestCall)
          throw past_limit(file, "nest deeper", kDeepestCall);
      }
      stages_of_[nodes[row]].insert(stage);
    }
  }

  /// A tied weight that a later stage knows only by its second name gets its first.
  TensorId parameter_id(TensorId id) {
    const TensorId weight = weight_of(id);
    std::string name = global(join_name(weight.module, weight.path));
    if (reference_ != nullptr) {
      if (auto first = reference_->fact("alias:" + name); !first.empty()) name = std::move(first);
    }
    const auto dot = name.rfind('.');
    id.module = dot == std::string::npos ? "" : name.substr(0, dot);
    id.path = name.substr(dot + 1) + id.path.substr(weight.path.size());
    return id;
  }

  void add_records(const TraceFile& file, const std::vector<int>& nodes) {
    const int rank = file.header().rank;
    const auto first_rows = first_passes(file);
    int norms = 0;
    for (const Entry& record : file.records()) {
      Shard shard{&record, &file, rank, 0, pipeline_.lane_of[static_cast<std::size_t>(rank)]};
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
      auto entry = catalog_.tensors_.lower_bound(id);
      if (entry == catalog_.tensors_.end() || entry->second->id != id) {
        Tensor& added = catalog_.storage_.emplace_back(Tensor{.id = id, .call = call});
        entry = catalog_.tensors_.emplace_hint(entry, added.id, seen_.emplace_back(&added));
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
      if (const Tensor* gradient = catalog_.find(tensor->id, Role::gradient)) {
        for (const Shard& shard : gradient->shards) users.insert(home_of_rank[shard.rank]);
      }
      for (auto call = catalog_.call_index_.lower_bound({tensor->id.module, 0});
           call != catalog_.call_index_.end() && call->first.first == tensor->id.module; ++call) {
        for (const int stage : stages_of_[call->second]) users.insert(home_of_stage[stage]);
      }
      const auto unused = [&](const Shard& shard) {
        return !users.contains(home_of_rank[shard.rank]);
      };
      if (!std::ranges::all_of(tensor->shards, unused)) std::erase_if(tensor->shards, unused);
    }
  }

  /// A container that the pipeline cuts takes its input in its first stage and gives its output
  /// in its last. What it takes and gives in between has no like in the unsharded model.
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

  /// Appends a call's events, and returns the depth after it.
  int walk(int index, int depth, std::vector<std::pair<int, bool>>& events) {
    node(index).depth_before = depth;
    events.emplace_back(index, true);
    for (const int child : node(index).children) depth = walk(child, depth, events);
    events.emplace_back(index, false);
    return node(index).depth_after = depth + (node(index).children.empty() ? 1 : 0);
  }

  void sort() {
    std::erase_if(seen_, [&](const Tensor* tensor) {
      return tensor->shards.empty() && catalog_.tensors_.erase(tensor->id) > 0;
    });
    for (const Tensor* tensor : seen_) {
      if (tensor->call >= 0) node(tensor->call).tensors.push_back(tensor);
    }
    std::vector<std::pair<int, bool>> events;
    int depth = 0;
    for (const int index : outermost_) depth = walk(index, depth, events);

    // Parameters go in the order in which their modules ran, and those of no call go last.
    std::map<std::string, std::size_t> began;
    for (const auto& [index, entering] : events)
      began.try_emplace(node(index).module, began.size());
    std::vector<std::vector<const Tensor*>> by_module(began.size() + 1);
    for (const Tensor* tensor : seen_) {
      if (tensor->call >= 0) continue;
      const auto found = began.find(tensor->id.module);
      by_module[found != began.end() ? found->second : began.size()].push_back(tensor);
    }
    const auto parameters = by_module | std::views::join;
    const auto append = [&](auto tensors, Role role) {
      for (const Tensor* tensor : tensors) {
        if (tensor->id.role == role) catalog_.order_.push_back(tensor);
      }
    };
    for (const Role role : {Role::weight, Role::buffer}) append(parameters, role);
    for (const auto& [index, entering] : events) {
      append(std::span(node(index).tensors), entering ? Role::input : Role::output);
    }
    for (const auto& [index, entering] : events | std::views::reverse) {
      append(std::span(node(index).tensors), entering ? Role::input_grad : Role::output_grad);
    }
    for (const Role role :
         {Role::grad_norm, Role::gradient, Role::state, Role::update, Role::master}) {
      append(parameters, role);
    }
  }

  Catalog& catalog_;
  const Catalog* reference_;
  const Rules& rules_;
  Pipeline pipeline_;
  std::map<std::string, std::string> names_;
  std::map<std::string, std::map<int, int>> first_index_;
  std::map<int, std::set<int>> stages_of_;
  std::vector<int> outermost_;
  std::vector<int> depths_;  ///< Of each call.
  std::vector<Tensor*> seen_;
};

std::string Tensor::missing() const {
  for (const Shard& shard : shards) {
    if (!shard.record->missing.empty()) return shard.record->missing;
  }
  return {};
}

Catalog::Catalog(std::vector<TraceFile> files, const Catalog* reference, const Rules& rules)
    : files_(std::move(files)) {
  for (const TraceFile& file : files_) {
    for (const auto& [key, value] : file.header().facts) {
      if (!value.empty()) facts_.try_emplace(key, value);
    }
  }
  Builder(*this, reference, rules).build();
}

const Tensor* Catalog::find(const TensorId& id) const {
  const auto found = tensors_.find(id);
  return found == tensors_.end() ? nullptr : found->second;
}

const Tensor* Catalog::find(TensorId id, Role role) const {
  id = weight_of(std::move(id));
  id.role = role;
  return find(id);
}

const CallNode* Catalog::find_call(const std::string& module, int index) const {
  const auto found = call_index_.find({module, index});
  return found == call_index_.end() ? nullptr : &call(found->second);
}

std::string Catalog::fact(const std::string& key) const {
  const auto found = facts_.find(key);
  return found == facts_.end() ? std::string() : found->second;
}

std::uint64_t Catalog::digest() const {
  std::vector<std::uint64_t> digests;
  digests.reserve(files_.size());
  for (const TraceFile& file : files_) digests.push_back(file.digest());
  return checksum(std::as_bytes(std::span(digests)));
}

TensorId weight_of(TensorId id) {
  id.path = id.path.substr(0, id.role == Role::state ? id.path.find('.') : std::string::npos);
  id.role = Role::weight;
  return id;
}

}  // namespace ttrace
