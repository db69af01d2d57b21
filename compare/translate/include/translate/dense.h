#pragma once

#include "graph/assembly.h"

namespace ttrace {

/// A tensor's values in memory, to be rearranged.
struct Dense {
  Shape shape;
  std::vector<double> values;

  [[nodiscard]] static Dense of(const Shard& shard);
  [[nodiscard]] static Dense of(Assembly whole, std::size_t replica = 0);
  [[nodiscard]] static Dense filled(Shape shape, double value);

  /// Exchanges a dim with the next one.
  [[nodiscard]] Dense swapped(std::size_t dim) const;
  /// Takes these indices along a dim.
  [[nodiscard]] Dense gathered(std::size_t dim, std::span<const std::int64_t> indices) const;

  /// As a shard of the same rank and microbatch as `like`, which declares no cuts.
  [[nodiscard]] Shard as_shard(Shard like) const;
};

/// Whether all of a tensor's values can be read from its shards.
[[nodiscard]] inline bool is_readable(const Tensor& tensor) {
  return tensor.missing().empty() && !tensor.is_sketched();
}

}  // namespace ttrace
