#pragma once

#include "graph/overlap.h"

namespace ttrace {

/// Reads ranges of a flattened whole, from each tile's first replica.
class WholeReader {
 public:
  explicit WholeReader(Assembly assembly);

  [[nodiscard]] const Shape& shape() const { return assembly_.shape; }
  /// The values last until the next call.
  [[nodiscard]] std::span<const double> read(Slice range);

 private:
  Assembly assembly_;
  std::vector<TileIntersection> intersections_;  ///< By tile.
  Slice loaded_;
  std::vector<double> values_;
};

}  // namespace ttrace
