#include "inspect/value_summary.h"

#include <algorithm>
#include <cmath>

#include "pair/samples.h"

namespace ttrace {
namespace {

constexpr std::int64_t kTallyChunk = 1 << 12;

/// Welford's running mean and variance, which keep their digits for values far from zero.
class ValueTally {
 public:
  void add(const ShardSum& piece, Slice range) {
    std::vector<double> values;
    for (auto at = range.begin; at < range.end; at += kTallyChunk) {
      values.resize(static_cast<std::size_t>(std::min(kTallyChunk, range.end - at)));
      piece.read(at, 1, values);
      for (const double value : values) add(value);
    }
  }

  [[nodiscard]] Summary result() const {
    Summary summary = so_far_;
    const auto finite = static_cast<double>(summary.count - summary.non_finite);
    if (finite == 0) summary.mean = NAN;
    summary.deviation = finite == 0 ? NAN : std::sqrt(squares_ / finite);
    summary.norm = std::sqrt(squares_ + (finite * summary.mean * summary.mean));
    return summary;
  }

 private:
  void add(double value) {
    ++so_far_.count;
    if (!std::isfinite(value)) {
      ++so_far_.non_finite;
      return;
    }
    so_far_.zeros += value == 0 ? 1 : 0;
    so_far_.min = std::fmin(so_far_.min, value);
    so_far_.max = std::fmax(so_far_.max, value);
    const double gap = value - so_far_.mean;
    so_far_.mean += gap / static_cast<double>(so_far_.count - so_far_.non_finite);
    squares_ += gap * (value - so_far_.mean);
  }

  Summary so_far_{.min = NAN, .max = NAN};
  double squares_ = 0;
};

/// Nothing if no declared layout tells some ranks apart, or if replicas differ.
std::optional<Summary> summarize_whole(const RunGraph& graph, const Tensor& tensor) {
  std::vector<std::vector<Shard>> groups = {tensor.shards};
  if (is_activation(tensor.id.role)) groups = match_samples(graph, graph).reference.group(tensor);
  ValueTally tally;
  for (const auto& shards : groups) {
    if (shards.empty()) continue;
    if (count_positions(free_positions(shards)) > 1) return std::nullopt;
    const auto assembly = assemble(shards, {});
    if (!assembly || assembly->replica_count() > 1) return std::nullopt;
    for (const Tile& tile : assembly->tiles) tally.add(tile.replicas.front(), tile.flat);
  }
  return tally.result();
}

}  // namespace

void summarize_values(const RunGraph& graph, const Tensor& tensor, Inventory::Item& item) {
  if (!tensor.missing().empty() || tensor.is_sketched()) return;
  for (const Shard& shard : tensor.shards) {
    ValueTally tally;
    tally.add({.terms = {{shard, 1 / shard.record->scale.value_or(1)}}}, shard.record->stored());
    const Shard& first = *std::ranges::find_if(tensor.shards, [&](const Shard& other) {
      return other.microbatch == shard.microbatch &&
             other.record->checksum == shard.record->checksum;
    });
    item.parts.push_back({shard.rank, shard.microbatch, shard.record->shape, tally.result(),
                          first.rank == shard.rank ? std::nullopt : std::optional(first.rank)});
  }
  if (tensor.shards.size() > 1) item.whole = summarize_whole(graph, tensor);
}

}  // namespace ttrace
