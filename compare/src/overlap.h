#pragma once

#include <functional>

#include "assembly.h"

namespace ttrace {

/// Indices of one dim that correspond.
struct Stretch {
  std::int64_t reference = 0;
  std::int64_t candidate = 0;
  std::int64_t size = 0;
};

/// Elements that correspond: all combinations of one stretch for each dim.
using Box = std::vector<std::vector<Stretch>>;

/// The box that pairs equal indices, as far as both shapes reach.
[[nodiscard]] Box common_box(const Shape& reference, const Shape& candidate);

/// Elements that lie side by side in the reference's whole and in a shard of each run.
struct Overlap {
  std::int64_t whole = 0;
  std::int64_t reference = 0;
  std::int64_t candidate = 0;
  std::int64_t size = 0;
};

/// What two slots share of a box, or with `probe` a few rows of it.
class Walk {
 public:
  using Visit = std::function<void(const Overlap&)>;

  Walk(const Slot& reference, const Slot& candidate, const Shape& whole, const Box& box,
       bool probe = false);

  /// A range of the reference's flattened whole that holds all of it. Empty if there is nothing.
  [[nodiscard]] Slice hull() const { return hull_; }
  /// Visits what lies in a range of that whole. Thread-safe.
  void visit(Slice window, const Visit& visit) const;

 private:
  struct Dim {
    std::vector<Overlap> overlaps;  ///< In indices of this dim.
    Overlap stride;                 ///< In elements; its `size` is unused.
  };

  [[nodiscard]] Slice reach(const Dim& dim, const Overlap& first, Slice window) const;
  void descend(std::size_t dim, const Overlap& base, Slice window, const Visit& visit) const;

  Slice reference_flat_;
  Slice candidate_flat_;
  std::vector<Dim> dims_;
  Slice hull_;
};

/// A slot that holds all of a whole, and no values.
[[nodiscard]] Slot whole_slot(const Shape& shape);

inline void for_each_overlap(const Slot& reference, const Slot& candidate, const Shape& whole,
                             const Box& box, const Walk::Visit& visit) {
  const Walk walk(reference, candidate, whole, box);
  walk.visit(walk.hull(), visit);
}

}  // namespace ttrace
