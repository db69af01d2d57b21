#pragma once

#include "checks/check.h"

/// Which ranks of one run should hold the same, with no reference to tell.
namespace ttrace {

/// Whether the framework's mesh axes tell all ranks apart.
[[nodiscard]] bool has_whole_mesh(const RunGraph& run);

/// A rank's index on the axes of one kind.
[[nodiscard]] std::vector<int> position_on(const RunGraph& run, int rank, NameRole kind);

/// The coordinates of a shard's declared cuts and sums.
[[nodiscard]] std::vector<int> declared_part(const Shard& shard);

class ReplicaMap {
 public:
  explicit ReplicaMap(const CheckInput& in);

  /// The sets of shards of a parameter's tensor that should be equal. Where nothing is declared,
  /// those are on the ranks whose weights began equal.
  [[nodiscard]] std::vector<std::vector<Shard>> replicas_of(const Tensor& tensor) const;
  /// Ranks with the same number began with the same of all weights.
  [[nodiscard]] int model_of(int rank) const { return model_of_.at(rank); }

 private:
  using Origins = std::map<int, std::uint64_t>;  ///< By rank. Equal numbers mark replicas.
  [[nodiscard]] std::vector<Origins> origins_of(const Tensor& tensor) const;

  const CheckInput& in_;
  const RunGraph& start_;
  std::vector<int> model_of_;
};

/// One shard's own values, whatever it is a part of.
[[nodiscard]] Assembly alone(const Shard& shard);
[[nodiscard]] Statistics compare_shards(Executor& executor, const Shard& a, const Shard& b);
/// The shards that differ from each other, or are declared to be other parts.
[[nodiscard]] std::vector<Shard> without_repeats(std::span<const Shard> shards);

}  // namespace ttrace
