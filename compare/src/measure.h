#pragma once

#include "overlap.h"
#include "ttrace/statistics.h"

namespace ttrace {

/// Which elements of the two runs are to be the same.
struct Alignment {
  struct Link {
    std::size_t reference = 0;
    std::size_t candidate = 0;
    std::vector<Box> boxes;
  };

  std::vector<Assembly> reference;
  std::vector<Assembly> candidate;
  std::vector<Link> links;

  /// Pairs two whole tensors by their indices.
  [[nodiscard]] static Alignment of(Assembly reference, Assembly candidate);
};

struct MeasureOptions {
  double scale = 1;  ///< Multiplies the candidate.
  /// A row is an index of dim 0, as for a parameter, and not a run along the last dim.
  bool rows_are_dim0 = false;
  double floor = 0;          ///< See `summarize`.
  double element_floor = 0;  ///< The same, for each element.
  /// If set, leaves out the elements whose guides differ by more than this, relatively.
  std::optional<double> agreement;
  double guide_scale = 1;
  bool round_reference = false;  ///< To the candidate's format, first.
  /// If set, leaves out the elements that both runs have at least this large, with one sign.
  std::optional<double> fill_limit;
  bool probe = false;  ///< Looks at a few rows only.
};

/// One full set of replicas against the reference.
struct Copy {
  Statistics statistics;
  std::vector<std::pair<int, Sums>> by_rank;  ///< In order of the ranks.
  std::size_t worst_part = 0;  ///< The reference's assembly that holds the worst row.
  Shape worst_index;           ///< That row's leading indices there.
};

[[nodiscard]] std::size_t most_copies(const std::vector<Assembly>& assemblies);

/// Compares shard against slice, for every version of every part. The crew shares the work out,
/// and for stored traces the result does not depend on its size.
[[nodiscard]] std::vector<Copy> measure(const Alignment& alignment, const MeasureOptions& options);

}  // namespace ttrace
