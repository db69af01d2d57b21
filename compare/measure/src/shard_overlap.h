#pragma once

#include "measure/measure.h"
#include "ttrace/row_difference.h"

namespace ttrace {

/// A tile of each run, and the elements that they have in common.
struct ShardOverlap {
  const ShardSum* reference = nullptr;
  const ShardSum* candidate = nullptr;
  std::size_t part = 0;  ///< The reference's assembly.
  TileIntersection elements;
};

/// All pairs of tiles that have something in common, in an order that depends on the alignment
/// alone.
[[nodiscard]] std::vector<ShardOverlap> find_overlaps(const Alignment& alignment,
                                                      std::size_t reference_replica,
                                                      std::size_t candidate_replica, bool probe);

/// The shards that an overlap reads: each side's terms, and the moments that both sides have.
struct OverlapShards {
  OverlapShards(const ShardOverlap& overlap, const MeasureOptions& options);

  std::vector<const Shard*> reference;
  std::vector<const Shard*> candidate;
  std::size_t moments = 0;  ///< How many at the end of each list are moments.
};

/// Adds the overlap's elements in a range of the reference's flattened whole to the sums of that
/// whole's rows. The calling process must have the values. Thread-safe for disjoint rows.
RunTotal compare_overlap(const ShardOverlap& overlap, Slice window, const MeasureOptions& options,
                         std::int64_t row_length, std::span<Sums> rows, const Executor& executor);

}  // namespace ttrace
