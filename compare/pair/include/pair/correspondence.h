#pragma once

#include "pair/samples.h"

namespace ttrace {

/// Which tensor and which sample of the candidate is which of the reference, in one step.
struct Correspondence {
  RunGraph reference;
  RunGraph candidate;
  const Rules& rules;
  SampleMap samples;
  std::vector<const Tensor*> partners;  ///< By `Tensor::index` of the reference.

  /// The candidate's tensor for one of the reference's, or null.
  [[nodiscard]] const Tensor* partner(const Tensor& tensor) const { return partners[tensor.index]; }
};

/// `rules` must outlive the result.
[[nodiscard]] Correspondence pair_runs(RunGraph reference, RunGraph candidate, const Rules& rules);

}  // namespace ttrace
