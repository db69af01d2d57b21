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

std::map<int, std::uint64_t> checksums_by_rank(const Tensor& tensor) {
  std::map<int, std::uint64_t> checksums;
  for (const Shard& shard : tensor.shards) checksums[shard.rank] += shard.record->checksum;
  return checksums;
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

std::vector<ReplicaMap::Origins> ReplicaMap::origins_of(const Tensor& tensor) const {
  if (is_declared(in_.candidate, tensor)) return {Origins()};
  const bool is_buffer = tensor.id.role == Role::buffer;
  TensorId id = is_buffer ? tensor.id : weight_of(tensor.id);
  id.step = start_.step();
  const Tensor* start = start_.find(id);
  Origins models;
  for (const int rank : tensor.ranks()) models[rank] = static_cast<std::uint64_t>(model_of(rank));
  if (start == nullptr || !start->missing().empty()) return {models};
  // The ranks that shard a tensor share its one scale.
  const bool is_scale = element_count(tensor.shard_shape()) == 1 &&
                        start_.info().role_of(NameOf::buffer, id.path) == NameRole::scale;
  if (is_buffer ? is_scale : !is_constant(in_.executor, *start)) return {checksums_by_rank(*start)};

  // A constant, such as a zero bias, is equal on the ranks that shard it too. But then its
  // module's output is not.
  const CallNode* call = is_buffer ? nullptr : start_.find_call(id.module, 0);
  if (call == nullptr) return {models};
  const auto output = std::ranges::find_if(call->tensors, [&](const Tensor* found) {
    return found->id.role == Role::output && found->missing().empty() &&
           found->ranks() == tensor.ranks() && !is_constant(in_.executor, *found);
  });
  if (output == call->tensors.end() || !call->children.empty() ||
      (*output)->shard_shape().empty() ||
      tensor.shard_shape() != Shape{(*output)->shard_shape().back()})
    return {models};
  return {models, checksums_by_rank(**output)};
}

std::vector<std::vector<Shard>> ReplicaMap::replicas_of(const Tensor& tensor) const {
  std::vector<std::vector<Shard>> found;
  if (tensor.shards.size() < 2 || !tensor.missing().empty()) return found;
  for (Origins& origin : origins_of(tensor)) {
    std::map<std::tuple<std::uint64_t, std::vector<int>, Shape, Slice>, std::vector<Shard>> sets;
    for (const Shard& shard : tensor.shards) {
      if (shard.record->range.size() > 0)
        sets[{origin[shard.rank], declared_part(shard), shard.record->shape, shard.record->range}]
            .push_back(shard);
    }
    for (auto& [key, shards] : sets) {
      if (shards.size() > 1) found.push_back(std::move(shards));
    }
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
