#pragma once

#include "measure/executor.h"
#include "pair/alignment.h"
#include "ttrace/statistics.h"

namespace ttrace {

struct MeasureOptions {
  double scale = 1;  ///< Multiplies the candidate.
  /// A row is an index of dim 0, as for a parameter, and not a run along the last dim.
  bool rows_are_dim0 = false;
  double floor = 0;          ///< See `summarize`.
  double element_floor = 0;  ///< The same, for each element.
  /// If set, leaves out the elements whose `Shard::moments` differ by more than this, relatively.
  std::optional<double> agreement;
  double moment_scale = 1;       ///< Multiplies the candidate's first moment.
  bool round_reference = false;  ///< To the candidate's dtype, first.
  /// If set, leaves out the elements that both runs have at least this large, with one sign.
  std::optional<double> fill_limit;
  bool probe = false;  ///< Looks at a few rows only.
};

/// How one replica of the whole tensor differs from the reference.
struct ReplicaDifference {
  Statistics statistics;
  std::vector<std::pair<int, Sums>> by_rank;  ///< In order of the ranks.
  std::size_t worst_part = 0;  ///< The reference's assembly that holds the worst row.
  Shape worst_index;           ///< That row's leading indices there.
};

/// Compares each of the candidate's shards with its slice of the reference, for every replica that
/// has other values. For stored traces, the number of threads and processes changes no bit.
[[nodiscard]] std::vector<ReplicaDifference> measure(Executor& executor, const Alignment& alignment,
                                                     const MeasureOptions& options);

/// The norm of all of a tensor, or of what lies beyond the given shape. 0 if it has no whole,
/// or if a sketch cannot tell that part from the rest.
[[nodiscard]] double norm_of(Executor& executor, const Tensor& tensor, const InferredLayout& layout,
                             const Shape* beyond = nullptr);

}  // namespace ttrace
