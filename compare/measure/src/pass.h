#pragma once

#include "shard_overlap.h"

namespace ttrace {

/// How the reference's assemblies fall into the rows that sums are kept for.
struct RowGrid {
  std::vector<std::int64_t> lengths;     ///< By assembly.
  std::vector<std::size_t> first = {0};  ///< Each assembly's first row, and then their number.
};

struct PassResult {
  std::vector<Sums> rows;
  std::int64_t count = 0;  ///< The elements that took part.
  std::map<int, Sums> by_rank;
};

/// Reads the overlaps once, and hashes what it reads on the way.
/// A probe gives a single row, and nothing by rank.
[[nodiscard]] PassResult run_pass(Executor& executor, std::vector<ShardOverlap> overlaps,
                                  const MeasureOptions& options, const RowGrid& grid);

}  // namespace ttrace
