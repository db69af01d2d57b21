#pragma once

#include "checks/check.h"

/// Why a tensor differs. Each cause is a test against the tensor's values.
namespace ttrace {

/// A tensor that failed.
struct Symptom {
  const CheckInput& in;
  const TensorResult& result;
  std::vector<int> ranks;  ///< Those whose shards are out of tolerance.

  const TensorPair& pair = result.pair;
  const TensorId& id = result.id();
  const Comparison& comparison = result.comparison.value();
  const Statistics& s = comparison.statistics();
  const Alignment alignment = in.alignment(result);

  /// Whether the tensor would match if its elements were lined up in another way.
  [[nodiscard]] bool matches_as(Alignment other) const {
    return is_explained_by(compare_aligned(in.executor, pair, std::move(other)));
  }
  /// Under a wide tolerance, something passes by chance. The cause also takes most of the error.
  [[nodiscard]] bool is_explained_by(const std::optional<Comparison>& fit,
                                     double rest = 1.0 / 3) const {
    return passes(fit) && fit->statistics().error <= rest * s.error;
  }
  [[nodiscard]] bool has_differing_replicas() const {
    return replicas_differ(in.executor, pair, alignment);
  }
};

struct Explanation {
  Cause cause;
  Evidence evidence;
  std::optional<double> factor;
};

/// Gives nothing unless the values bear the cause out.
using CauseTest = std::optional<Explanation>(const Symptom& symptom);

CauseTest test_non_finite, test_zeros, test_zero_microbatch, test_low_precision, test_own_start,
    test_update_rule;                                         // values.cpp
CauseTest test_missing_reduction;                             // reduction.cpp
CauseTest test_offset, test_scale, test_scale_by_microbatch;  // scale.cpp
CauseTest test_permuted, test_stale, test_repeated_shard;     // misplaced.cpp
CauseTest test_replicas_disagree, test_localized;             // extent.cpp

/// The finding for a failed tensor, with the first cause whose test holds. It names the tensor's
/// own module, which the caller may know better.
[[nodiscard]] Finding explain(const CheckInput& in, const TensorResult& failed);

/// Whether it is one number in each microbatch.
[[nodiscard]] bool is_scalar(const Symptom& symptom);
/// The index of the row that differs most.
[[nodiscard]] Evidence worst_row(const Symptom& symptom);
/// The sizes of the candidate's job that equal a factor or its inverse.
[[nodiscard]] std::vector<Evidence> sizes_equal_to(const CheckInput& in, double factor);

}  // namespace ttrace
