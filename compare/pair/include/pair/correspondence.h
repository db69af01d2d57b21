#pragma once

#include "pair/samples.h"

namespace ttrace {

/// What it took to put the two runs into the same terms.
struct Translation {
  std::vector<Conversion> conversions;  ///< For a port, one for each of its weights.
  /// By the candidate's name: what a weight is really made of, if not as in the other layers.
  std::map<std::string, Conversion> deviations;
  bool decodes = false;  ///< One run's calls were joined along the positions.
  int step_offset = 0;

  [[nodiscard]] bool is_port() const { return !conversions.empty(); }
};

/// Which tensor and which sample of the candidate is which of the reference, in one step.
struct Correspondence {
  RunGraph reference;
  RunGraph candidate;
  const Rules& rules;
  SampleMap samples;
  std::vector<const Tensor*> partners;  ///< By `Tensor::index` of the reference.

  /// The partner of an item in a list that grows with the batch, such as one of a tensor for each
  /// image. In the candidate it has another index, and another one for each microbatch.
  struct ListItem {
    Tensor tensor;
    std::vector<std::vector<Shard>> groups;  ///< By the reference's microbatch.
  };
  std::map<const Tensor*, ListItem> list_items;  ///< By the reference's tensor.
  Translation translation;

  /// The candidate's tensor for one of the reference's, or null.
  [[nodiscard]] const Tensor* partner(const Tensor& tensor) const { return partners[tensor.index]; }
};

/// `rules` must outlive the result. `known` spares it matching the samples.
[[nodiscard]] Correspondence pair_runs(RunGraph reference, RunGraph candidate, const Rules& rules,
                                       std::optional<SampleMap> known = {});

}  // namespace ttrace
