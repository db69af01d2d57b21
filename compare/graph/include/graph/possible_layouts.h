#pragma once

#include "graph/assembly.h"
#include "ttrace/error.h"

namespace ttrace {

/// Thrown, before they are made, for more layouts than the limits allow.
struct TooManyLayouts : Error {
  explicit TooManyLayouts(const std::string& subject = "the batch")
      : Error(
            "cannot infer how " + subject + " is sharded",
            {"its ranks and dims allow more layouts than the limit"},
            "declare its layout with DTensor, check on fewer ranks, or leave it out with a rule") {}
};

/// The layouts that lead to different shapes: each axis cuts some dim, or none. Simplest first.
[[nodiscard]] std::vector<InferredLayout> coarse_layouts(int count, std::size_t dims);

/// What inference may consider beyond replicas and contiguous cuts.
struct AllowedSplits {
  bool sums = false;
  bool means = false;
  /// Cuts that come from merging dims, such as a slice of the heads in [batch * heads, ...].
  bool any_stride = false;
};

/// The layouts that give the same shapes as a coarse one, simplest first. None of them puts
/// contiguous shards in another order than their ranks.
[[nodiscard]] std::vector<InferredLayout> refinements(const InferredLayout& coarse,
                                                      const Shape& local, AllowedSplits allowed);

}  // namespace ttrace
