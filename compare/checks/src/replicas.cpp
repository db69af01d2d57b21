#include "replicas.h"

#include <algorithm>

#include "measure/scan.h"

namespace ttrace {
namespace {

bool is_declared(const RunGraph& run, const Tensor& tensor) {
  std::size_t ranks = 1;
  for (const Placement& placement : tensor.shards.front().record->layout)
    ranks *= placement.at.size;
  if (ranks > 1 && ranks == tensor.ranks().size()) return true;
  // Experts may be spread by hand over ranks that the framework takes for replicas.
  return has_whole_mesh(run) &&
         (!run.is_expert(tensor.id) || !position_on(run, 0, NameRole::expert).empty());
}

}  // namespace

bool has_whole_mesh(const RunGraph& run) {
  std::size_t ranks = 1;
  for (const Coordinate& at : run.axes(0))
    ranks *= run.axis_role(at) == NameRole::expert ? 1 : at.size;
  return ranks == run.files().size();
}

std::vector<int> position_on(const RunGraph& run, int rank, NameRole kind) {
  std::vector<int> position;
  for (const Coordinate& at : run.axes(rank)) {
    if (run.axis_role(at) == kind) position.push_back(at.index);
  }
  return position;
}

std::vector<int> declared_part(const Shard& shard) {
  std::vector<int> part;
  for (const auto& [at, split] : shard.record->layout) {
    if (split.cuts() || split.partial()) part.push_back(at.index);
  }
  return part;
}

ReplicaMap::ReplicaMap(const CheckInput& in)
    : in_(in), start_(in.candidate_before != nullptr ? *in.candidate_before : in.candidate) {
  std::vector<std::vector<std::uint64_t>> held(start_.files().size());
  for (const Tensor* weight : start_.tensors()) {
    if (weight->id.role != Role::weight) continue;
    for (const Shard& shard : weight->shards) held[shard.rank].push_back(shard.record->checksum);
  }
  std::map<std::vector<std::uint64_t>, int> models;
  for (const auto& sums : held)
    model_of_.push_back(models.try_emplace(sums, static_cast<int>(models.size())).first->second);
}

std::vector<std::vector<Shard>> ReplicaMap::replicas_of(const Tensor& tensor) const {
  TensorId id = weight_of(tensor.id);
  id.step = start_.step();
  const Tensor* weight = start_.find(id);
  if (tensor.shards.size() < 2 || !tensor.missing().empty()) return {};
  std::map<int, std::uint64_t> origin;
  if (!is_declared(in_.candidate, tensor)) {
    for (const int rank : tensor.ranks()) origin[rank] = static_cast<std::uint64_t>(model_of(rank));
    // A constant, such as a zero bias, is equal on the ranks that shard it too.
    if (weight != nullptr && weight->missing().empty() && !is_constant(in_.executor, *weight)) {
      for (const Shard& shard : weight->shards) origin[shard.rank] = shard.record->checksum;
    }
  }
  std::map<std::tuple<std::uint64_t, std::vector<int>, Shape, Slice>, std::vector<Shard>> sets;
  for (const Shard& shard : tensor.shards) {
    if (shard.record->range.size() > 0)
      sets[{origin[shard.rank], declared_part(shard), shard.record->shape, shard.record->range}]
          .push_back(shard);
  }
  std::vector<std::vector<Shard>> found;
  for (auto& [key, shards] : sets) {
    if (shards.size() > 1) found.push_back(std::move(shards));
  }
  return found;
}

Assembly alone(const Shard& shard) {
  const RecordView& record = *shard.record;
  const ShardSum values{{{shard, 1 / record.scale.value_or(1)}}, {shard}};
  return {record.shape, {{whole_tile(record.shape).region, record.range, {values}}}};
}

Statistics compare_shards(Executor& executor, const Shard& a, const Shard& b) {
  const MeasureOptions options{.rows_are_dim0 = !is_activation(a.record->id.role)};
  return measure(executor, Alignment::of(alone(a), alone(b)), options).front().statistics;
}

std::vector<Shard> without_repeats(std::span<const Shard> shards) {
  std::set<std::tuple<std::uint64_t, std::vector<int>, Slice>> seen;
  std::vector<Shard> distinct;
  for (const Shard& shard : shards) {
    if (seen.emplace(shard.record->checksum, declared_part(shard), shard.record->range).second)
      distinct.push_back(shard);
  }
  return distinct;
}

}  // namespace ttrace
