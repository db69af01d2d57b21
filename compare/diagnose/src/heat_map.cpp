

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "diagnose/diagnose.h"
#include "ttrace/trace.h"

namespace ttrace {
namespace {

using Edges = std::vector<std::int64_t>;

/// Each map costs two more passes over its tensor.
constexpr int kMaxHeatMaps = 16;
constexpr std::int64_t kHeatRows = 64;
constexpr std::int64_t kHeatColumns = 96;
constexpr std::int64_t kLongestHeatRun = 1 << 12;

/// About `cells` cells that end at every border, unless there are more borders than that.
Edges cell_edges(std::set<std::int64_t> borders, std::int64_t extent, std::int64_t cells) {
  if (std::ssize(borders) > cells + 1) borders.clear();
  borders.insert({0, extent});
  Edges edges = {0};
  for (const auto border : borders) {
    const auto begin = edges.back();
    const auto size = border - begin;
    const auto count = std::min(size, std::max<std::int64_t>(1, size * cells / extent));
    for (std::int64_t i = 1; i <= count; ++i) edges.push_back(begin + (size * i / count));
  }
  return edges;
}

std::size_t cell_at(const Edges& edges, std::int64_t index) {
  return static_cast<std::size_t>(std::ranges::upper_bound(edges, index) - edges.begin()) - 1;
}

/// Lays a tensor flat. Its rows are those of the statistics, one microbatch after the other.
class HeatMapper {
 public:
  HeatMapper(const Alignment& alignment, const MeasureOptions& options)
      : alignment_(alignment), options_(options) {
    for (const Assembly& part : alignment.reference) {
      const auto count = element_count(part.shape);
      const bool by_dim0 = options.rows_are_dim0 && part.shape.size() > 1;
      std::int64_t length = 1;
      if (count > 0 && !part.shape.empty())
        length = by_dim0 ? count / part.shape[0] : part.shape.back();
      lengths_.push_back(length);
      first_rows_.push_back(first_rows_.back() + (count / length));
    }
  }

  std::optional<HeatMap> draw() {
    if (first_rows_.back() == 0) return std::nullopt;
    std::vector<std::uint64_t> holders(static_cast<std::size_t>(first_rows_.back()));
    std::set<std::int64_t> column_borders;
    for_each_run(0, [&](const RowRun& run) {
      if (run.starts) column_borders.insert(run.column);
      // Rows with equal sums have the same shards in the same places.
      const auto mark = static_cast<std::uint64_t>(run.shard) + 1;
      holders[static_cast<std::size_t>(run.row)] +=
          mark * mark * static_cast<std::uint64_t>(run.size * ((2 * run.column) + run.size));
    });
    order_rows(holders);
    std::vector<std::uint64_t> placed(holders.size());
    for (std::size_t row = 0; row < holders.size(); ++row)
      placed[static_cast<std::size_t>(place(static_cast<std::int64_t>(row)))] = holders[row];
    std::set<std::int64_t> row_borders;
    for (std::size_t row = 1; row < placed.size(); ++row) {
      if (placed[row] != placed[row - 1]) row_borders.insert(static_cast<std::int64_t>(row));
    }
    map_.row_edges = cell_edges(std::move(row_borders), first_rows_.back(), kHeatRows);
    map_.column_edges =
        cell_edges(std::move(column_borders), std::ranges::max(lengths_), kHeatColumns);
    map_.cells.resize((map_.row_edges.size() - 1) * (map_.column_edges.size() - 1), {NAN});
    for (std::size_t replica = 0; replica < most_replicas(alignment_.candidate); ++replica)
      shade(replica);
    return std::move(map_);
  }

 private:
  /// Elements of one row that lie side by side in both runs.
  struct RowRun {
    const ShardSum* reference;
    const ShardSum* candidate;
    std::int64_t reference_index, candidate_index, row, column, size;
    int shard;
    bool starts;  ///< It does not just go on with the run before.
  };

  /// A dim that is laid out along the rows.
  struct RowDim {
    std::string name;
    std::int64_t size = 1;
    std::int64_t stride = 1;
  };

  int shard_of(const Tile& tile) {
    std::set<int> ranks;
    for (const ShardSum& replica : tile.replicas) {
      for (const Shard& holder : replica.holders) ranks.insert(holder.rank);
    }
    const std::string name = describe_ranks({ranks.begin(), ranks.end()});
    if (std::ranges::count(map_.shards, name) == 0) map_.shards.push_back(name);
    return static_cast<int>(std::ranges::find(map_.shards, name) - map_.shards.begin());
  }

  void for_each_run(std::size_t replica, const std::function<void(const RowRun&)>& visit) {
    for (const auto& link : alignment_.links) {
      const Assembly& whole = alignment_.reference[link.reference];
      const auto length = lengths_[link.reference];
      for (const Tile& c : alignment_.candidate[link.candidate].tiles) {
        const int shard = shard_of(c);
        for (const Tile& r : whole.tiles) {
          const auto split = [&](const ElementRun& o) {
            for (std::int64_t at = 0, size = 0; at < o.size; at += size) {
              const auto column = (o.whole + at) % length;
              size = std::min({o.size - at, length - column, kLongestHeatRun});
              visit({&r.replica(0), &c.replica(replica), o.reference + at, o.candidate + at,
                     first_rows_[link.reference] + ((o.whole + at) / length), column, size, shard,
                     at == 0});
            }
          };
          alignment_.visit(link, r, c, split);
        }
      }
    }
  }

  /// Puts the dims that are sharded outermost, so that each shard's rows lie together.
  void order_rows(const std::vector<std::uint64_t>& holders) {
    const auto& parts = alignment_.reference;
    const Shape& shape = parts.front().shape;
    const std::size_t last = std::max<std::size_t>(shape.size(), 1) - 1;
    const std::size_t leading = options_.rows_are_dim0 ? std::min<std::size_t>(last, 1) : last;
    map_.shape = to_string(shape);
    map_.columns =
        leading == last ? fmt::format("dim {}", last) : fmt::format("dims 1 to {}", last);
    std::int64_t stride = first_rows_.back();
    if (!std::ranges::all_of(parts, [&](const Assembly& part) { return part.shape == shape; })) {
      map_.rows = "the rows of each microbatch";
      dims_ = {{"", stride}};
      return;
    }
    const auto add = [&](std::string name, std::int64_t size) {
      if (size > 1) dims_.push_back({std::move(name), size, stride /= size});
    };
    add("microbatch", std::ssize(parts));
    for (std::size_t dim = 0; dim < leading; ++dim) add(fmt::format("dim {}", dim), shape[dim]);
    std::ranges::stable_partition(dims_, [&](const RowDim& dim) {
      const auto step = static_cast<std::size_t>(dim.stride);
      for (std::size_t row = step; row < holders.size(); ++row) {
        const bool first = row / step % static_cast<std::size_t>(dim.size) == 0;
        if (!first && holders[row] != holders[row - step]) return true;
      }
      return false;
    });
    for (const RowDim& dim : dims_) map_.rows += (map_.rows.empty() ? "" : ", then ") + dim.name;
  }

  [[nodiscard]] std::int64_t place(std::int64_t row) const {
    std::int64_t placed = 0;
    for (const RowDim& dim : dims_) placed = (placed * dim.size) + (row / dim.stride % dim.size);
    return placed;
  }

  void shade(std::size_t replica) {
    struct Block {
      Sums sums;
      double count = 0;
    };
    std::vector<Block> blocks(map_.cells.size());
    Block all;
    std::vector<double> ours(kLongestHeatRun);
    std::vector<double> theirs(kLongestHeatRun);
    for_each_run(replica, [&](const RowRun& run) {
      const auto row = cell_at(map_.row_edges, place(run.row));
      for (std::int64_t at = 0, size = 0; at < run.size; at += size) {
        const auto column = cell_at(map_.column_edges, run.column + at);
        size = std::min(run.size - at, map_.column_edges[column + 1] - run.column - at);
        const std::span r(ours.data(), static_cast<std::size_t>(size));
        const std::span c(theirs.data(), r.size());
        run.reference->read(run.reference_index + at, 1, r);
        run.candidate->read(run.candidate_index + at, options_.scale, c);
        const auto index = (row * (map_.column_edges.size() - 1)) + column;
        int& shard = map_.cells[index].shard;
        shard = blocks[index].count == 0 || shard == run.shard ? run.shard : -1;
        const Sums sums = difference(r, c);
        for (Block* block : {&blocks[index], &all}) {
          block->sums += sums;
          block->count += static_cast<double>(size);
        }
      }
    });
    const double typical = all.sums.rr > 0 ? all.sums.rr / all.count : 1;
    for (std::size_t i = 0; i < blocks.size(); ++i) {
      const auto& [sums, count] = blocks[i];
      if (count == 0) continue;
      const double error = sums.non_finite > 0 ? INFINITY : std::sqrt(sums.dd / count / typical);
      map_.cells[i].error = std::fmax(map_.cells[i].error, error);
    }
  }

  const Alignment& alignment_;
  const MeasureOptions& options_;
  std::vector<std::int64_t> lengths_;
  std::vector<std::int64_t> first_rows_ = {0};
  std::vector<RowDim> dims_;
  HeatMap map_;
};

}  // namespace

std::vector<Finding> with_heat_maps(const CheckInput& in, std::vector<Finding> findings) {
  int drawn = 0;
  for (Finding& finding : findings) {
    const TensorResult* result = finding.tensor ? in.results.find(*finding.tensor) : nullptr;
    if (result == nullptr || result->status != Status::failed ||
        result->id().step != finding.step || result->pair.is_sketched())
      continue;
    finding.heat_map = HeatMapper(in.alignment(*result), result->pair.options).draw();
    if (++drawn == kMaxHeatMaps) break;
  }
  return findings;
}

}  // namespace ttrace
