#pragma once

#include "pair/samples.h"
#include "translate/rows.h"

namespace ttrace {

/// How an activation's leading dims are brought into the reference's order and number.
struct Arrangement {
  enum class Batch : std::uint8_t { as_is, major, minor };

  Batch unflattened = Batch::as_is;  ///< Dim 0 is split into the batch and the rest first.
  int swap = -1;                     ///< This dim and the next are exchanged.
  bool merges_last = false;          ///< Surplus dims are merged at the end, and not at the start.
  bool adds_bias = false;            ///< The candidate's module leaves its bias to its caller.

  friend auto operator<=>(const Arrangement&, const Arrangement&) = default;
};

/// What in the candidate may stand for an activation of the reference.
struct Source {
  /// One tensor, whose features belong to the rows of a converted weight.
  struct Piece {
    const Tensor* tensor = nullptr;
    const Tensor* weight = nullptr;
    bool transposed = false;  ///< They belong to its columns.
    /// For each of those, the reference's feature, or -1. Empty if the tensor is taken as it is.
    std::vector<std::int64_t> features;
  };

  std::vector<Piece> pieces;
  const Tensor* bias = nullptr;

  [[nodiscard]] const Tensor& first() const { return *pieces.front().tensor; }
  /// The same for the gradients. Nothing if one was not recorded.
  [[nodiscard]] std::optional<Source> gradient(const RunGraph& candidate) const;
  /// Those that could give it so many dims, the plainest first.
  [[nodiscard]] std::vector<Arrangement> arrangements(std::size_t dims) const;
  /// Each rank's shards with so many dims. Empty if the shapes rule that out.
  [[nodiscard]] std::vector<Shard> shards(const Arrangement& how, std::size_t dims,
                                          const Batches& batches) const;
};

}  // namespace ttrace
