#pragma once

#include <vector>

#include "random.h"
#include "ttrace/layout.h"

namespace ttrace::test {

/// A tensor in row-major order.
struct Dense {
  Shape shape;
  std::vector<double> numbers;
};

/// Whole numbers, so that partial sums are exact in FP32.
[[nodiscard]] Dense random_dense(Random& random, const Shape& shape);

/// The given indices of one dim.
[[nodiscard]] Dense take(const Dense& tensor, std::size_t dim,
                         const std::vector<std::int64_t>& indices);

/// A whole's shape, and how each mesh axis spreads it. The coordinates' indices are all 0.
struct Sharding {
  Shape whole;
  Layout mesh;
};

/// What a random sharding may consist of.
struct Repertoire {
  std::vector<Split::Kind> kinds;
  /// Keeps to what inference tries: the fused sections of real models, and a second cut of one dim
  /// only as sequence parallelism makes it.
  bool inferable = false;
  int most_ranks = 64;
};

/// One to three axes, and a shape that they can cut.
[[nodiscard]] Sharding random_sharding(Random& random, const Repertoire& repertoire);

/// As in "[6, 4] by a0[0/2]=slice(1)".
[[nodiscard]] std::string describe(const Sharding& sharding);

struct Held {
  Layout layout;
  Dense tensor;
};

/// What each rank holds, with the last axis running fastest. It asks of each index who owns it,
/// and so shares no arithmetic with the ranges that libttrace composes.
[[nodiscard]] std::vector<Held> shard(const Dense& whole, const Layout& mesh);

}  // namespace ttrace::test
