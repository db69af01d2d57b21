#pragma once

#include "graph/row_sketches.h"
#include "shard_overlap.h"

namespace ttrace {

/// Compares the overlaps through their sketches. Sketches are small, so every process does all of
/// the work. The worst row is left to the caller to locate.
[[nodiscard]] ReplicaDifference compare_sketches(const Alignment& alignment,
                                                 std::span<const ShardOverlap> overlaps,
                                                 CommonSketch form, const MeasureOptions& options);

}  // namespace ttrace
