#include "graph/pipeline.h"

#include <algorithm>
#include <numeric>
#include <set>

#include "ttrace/run_info.h"

namespace ttrace {
namespace {

/// What a chunk of one rank did.
struct ChunkUse {
  std::string_view first;              ///< The first module with weights that it called.
  std::set<std::string_view> modules;  ///< All modules with weights that it called.
  /// The checksums of what it took and gave, of floating tensors only.
  std::set<std::uint64_t> inputs;
  std::set<std::uint64_t> outputs;

  /// Replicas may take different branches, and the stages of a pipeline may share a module.
  [[nodiscard]] bool is_replica_of(const ChunkUse& other) const {
    const auto intersect = [](const auto& some, const auto& others) {
      return std::ranges::any_of(some, [&](const auto& item) { return others.contains(item); });
    };
    return intersect(modules, other.modules) && inputs.empty() == other.inputs.empty() &&
           !intersect(inputs, other.outputs) && !intersect(outputs, other.inputs);
  }
};

/// By chunk.
std::map<int, ChunkUse> uses_of(const TraceFile& file) {
  std::set<std::string_view> owners;
  for (const RecordView& record : file.records()) {
    if (record.id.role == Role::weight && !record.id.module.empty())
      owners.insert(record.id.module);
  }
  std::map<int, ChunkUse> uses;
  for (const Call& call : file.calls()) {
    ChunkUse& use = uses[call.chunk];
    if (call.recomputed || !owners.contains(call.module)) continue;
    if (use.modules.empty()) use.first = call.module;
    use.modules.insert(call.module);
  }
  for (const RecordView& record : file.records()) {
    const Role role = record.id.role;
    if ((role != Role::input && role != Role::output) || !is_floating(record.dtype) ||
        record.bytes() == 0) {
      continue;
    }
    if (const Call& call = file.calls()[static_cast<std::size_t>(record.call_row)];
        call.parent < 0) {
      ChunkUse& use = uses[call.chunk];
      (role == Role::input ? use.inputs : use.outputs).insert(record.checksum);
      // An input is whole, so all that it shares with a sketched output is its shape.
      if (role == Role::input || record.sketch) {
        (role == Role::input ? use.inputs : use.outputs)
            .insert(checksum(std::as_bytes(std::span(record.shape))));
      }
    }
  }
  return uses;
}

/// Identifies each undeclared stage by the first rank that ran it.
class StageFinder {
 public:
  int of(int chunk, ChunkUse use, int rank) {
    const auto [known, added] = by_first_.try_emplace({chunk, use.first}, rank);
    if (!added) return known->second;
    for (const auto& [other, leader] : uses_[chunk]) {
      if (use.is_replica_of(other)) return known->second = leader;
    }
    uses_[chunk].emplace_back(std::move(use), rank);
    return rank;
  }

 private:
  std::map<std::pair<int, std::string_view>, int> by_first_;
  std::map<int, std::vector<std::pair<ChunkUse, int>>> uses_;
};

}  // namespace

Pipeline find_pipeline(std::span<const TraceFile> files) {
  using Order = std::pair<long, int>;
  StageFinder finder;
  std::map<std::pair<int, int>, Order> orders;
  std::map<Order, int> stages;
  for (const TraceFile& file : files) {
    const int rank = file.header().rank;
    for (auto& [chunk, use] : uses_of(file)) {
      const auto declared = declared_stage(file.header(), chunk);
      const Order order =
          declared ? Order{*declared, 0} : Order{chunk, finder.of(chunk, std::move(use), rank)};
      orders[{rank, chunk}] = order;
      stages[order] = 0;
    }
  }
  Pipeline pipeline{.stages = 0};
  for (auto& [order, stage] : stages) stage = pipeline.stages++;
  pipeline.stage_rank_of.assign(files.size(), -1);
  std::map<int, int> members;
  for (const auto& [holder, order] : orders) {
    pipeline.stage_of[holder] = stages[order];
    int& stage_rank = pipeline.stage_rank_of.at(static_cast<std::size_t>(holder.first));
    if (stage_rank < 0) stage_rank = members[stages[order]]++;
  }
  return pipeline;
}

std::vector<int> first_passes(const TraceFile& file) {
  const auto& calls = file.calls();
  std::vector<int> rows(calls.size(), -1);
  if (std::ranges::none_of(calls, &Call::recomputed)) {
    std::iota(rows.begin(), rows.end(), 0);
    return rows;
  }
  std::vector<std::uint64_t> first_input(calls.size());
  for (const RecordView& record : file.records()) {
    if (record.id.role != Role::input) continue;
    auto& known = first_input[static_cast<std::size_t>(record.call_row)];
    if (known == 0) known = record.checksum;
  }

  // A module that is called several times is recomputed in another order, so its input decides.
  std::map<std::tuple<std::string, int, int>, std::vector<std::size_t>> originals;
  std::vector<bool> claimed(calls.size());
  for (std::size_t row = 0; row < calls.size(); ++row) {
    auto& earlier = originals[{calls[row].module, calls[row].chunk, calls[row].microbatch}];
    if (!calls[row].recomputed) {
      earlier.push_back(row);
      rows[row] = static_cast<int>(row);
    } else if (!earlier.empty()) {
      const auto best = std::ranges::max(earlier, {}, [&](std::size_t other) {
        return std::tuple(first_input[other] == first_input[row], !claimed[other], other);
      });
      claimed[best] = true;
      rows[row] = static_cast<int>(best);
    }
  }
  return rows;
}

}  // namespace ttrace
