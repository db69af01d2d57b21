#pragma once

#include <functional>

#include "graph/assembly.h"

namespace ttrace {

/// A range of indices along one dim, and where it starts in each run.
struct IndexRange {
  std::int64_t reference = 0;
  std::int64_t candidate = 0;
  std::int64_t size = 0;
};

/// Elements that correspond: the Cartesian product of these ranges, by dim.
using Box = std::vector<std::vector<IndexRange>>;

/// The box that pairs equal indices, as far as both shapes reach.
[[nodiscard]] Box common_box(const Shape& reference, const Shape& candidate);

/// Elements that lie side by side in the reference's whole and in a shard of each run.
struct ElementRun {
  std::int64_t whole = 0;
  std::int64_t reference = 0;
  std::int64_t candidate = 0;
  std::int64_t size = 0;
};

/// The elements of a box that lie in a tile of each run; with `probe`, a few rows of them.
class TileIntersection {
 public:
  using Visit = std::function<void(const ElementRun&)>;

  TileIntersection(const Tile& reference, const Tile& candidate, const Shape& whole, const Box& box,
                   bool probe = false);

  /// A range of the reference's flattened whole that holds all of it. Empty if there is nothing.
  [[nodiscard]] Slice hull() const { return hull_; }
  /// Visits what lies in a range of that whole. Thread-safe.
  void visit(Slice window, const Visit& visit) const;

 private:
  struct Dim {
    std::vector<ElementRun> overlaps;  ///< In indices of this dim.
    ElementRun stride;                 ///< In elements; its `size` is unused.
  };

  [[nodiscard]] Slice reach(const Dim& dim, const ElementRun& first, Slice window) const;
  void descend(std::size_t dim, const ElementRun& base, Slice window, const Visit& visit) const;

  Slice reference_flat_;
  Slice candidate_flat_;
  std::vector<Dim> dims_;
  Slice hull_;
};

/// A tile that holds all of a whole, and no values.
[[nodiscard]] Tile whole_tile(const Shape& shape);

}  // namespace ttrace
