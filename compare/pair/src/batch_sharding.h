#pragma once

#include "pair/samples.h"

namespace ttrace {

/// One way in which a run's ranks may share the global batch.
struct BatchSharding {
  std::map<int, int> replica_of;  ///< The data-parallel replica of each stage rank.
  InferredLayout layout;          ///< How a replica's ranks share each input.
  int batch_dim = 0;
};

/// The likeliest first: ranks with equal inputs are one replica, unless the framework declares
/// the axis that splits the batch.
[[nodiscard]] std::vector<BatchSharding> possible_shardings(const RunGraph& graph);

/// The samples, and their values rounded so that dtypes do not tell them apart.
struct SampleValues {
  Batches batches;
  std::vector<std::vector<float>> values;
};

[[nodiscard]] std::optional<SampleValues> read_samples(const RunGraph& graph,
                                                       const BatchSharding& sharding);

}  // namespace ttrace
