#pragma once

#include "graph/overlap.h"

namespace ttrace {

/// Which elements of a tensor are to be the same in the two runs.
struct Alignment {
  /// Two assemblies, by their indices, and the elements that they share.
  struct Link {
    std::size_t reference = 0;
    std::size_t candidate = 0;
    std::vector<Box> boxes;
  };

  std::vector<Assembly> reference;  ///< One for each microbatch, or a single one.
  std::vector<Assembly> candidate;
  std::vector<Link> links;

  /// Visits the elements that a link pairs in a tile of the reference and one of the candidate.
  void visit(const Link& link, const Tile& ours, const Tile& theirs,
             const TileIntersection::Visit& visitor) const {
    for (const Box& box : link.boxes) {
      const TileIntersection shared(ours, theirs, reference[link.reference].shape, box);
      shared.visit(shared.hull(), visitor);
    }
  }

  /// Pairs two whole tensors index by index.
  [[nodiscard]] static Alignment of(Assembly reference, Assembly candidate) {
    Alignment alignment{.links = {{0, 0, {common_box(reference.shape, candidate.shape)}}}};
    alignment.reference.push_back(std::move(reference));
    alignment.candidate.push_back(std::move(candidate));
    return alignment;
  }
};

}  // namespace ttrace
