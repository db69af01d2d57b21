#pragma once

#include "measure/measure.h"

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

/// Reads one replica of each tile of both runs once, and hashes what it reads on the way.
/// A probe gives a single row, and nothing by rank.
[[nodiscard]] PassResult run_pass(Executor& executor, const Alignment& alignment,
                                  std::size_t reference_replica, std::size_t candidate_replica,
                                  const MeasureOptions& options, const RowGrid& grid);

}  // namespace ttrace
