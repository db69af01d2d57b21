#pragma once

#include <span>

#include "graph/run_graph.h"

namespace ttrace {

/// What a layout builds on.
enum class LayoutSource : std::uint8_t {
  declared,       ///< The framework's placements.
  declared_cuts,  ///< Only their cuts and sums: a diagnosis doubts that replicas are replicas.
  rule,           ///< The rules file, in place of any placement.
};

/// An inferred layout. The ranks that a declared layout leaves indistinguishable are numbered in
/// order and read as a mesh, outermost axis first. No factors means that they are replicas.
struct InferredLayout {
  struct Factor {
    int size = 1;
    Split split;

    friend auto operator<=>(const Factor&, const Factor&) = default;
  };

  std::vector<Factor> factors;
  /// The mesh position of each stage rank. If empty, it follows from the shards at hand. But a
  /// parameter's optimizer state may lie on fewer ranks than its value.
  std::map<int, int> positions;
  LayoutSource source = LayoutSource::declared;

  [[nodiscard]] bool partial() const;
};

/// Numbers the ranks of a stage that no declared placement tells apart, by their stage rank.
[[nodiscard]] std::map<int, int> free_positions(std::span<const Shard> shards,
                                                LayoutSource source = LayoutSource::declared);
[[nodiscard]] int count_positions(const std::map<int, int>& positions);

/// A shard, as one term of a weighted sum.
struct Term {
  Shard shard;
  double weight = 1;
};

/// The values of a tile: one shard, or the sum of several.
struct ShardSum {
  std::vector<Term> terms;
  std::vector<Shard> holders;  ///< All that hold these very values, or a part in their sum.

  void add(const ShardSum& other, double weight);
  /// Widens `out.size()` elements from an index of the flattened shard on, times `scale`.
  void read(std::int64_t index, double scale, std::span<double> out) const;
};

/// A region of the whole tensor, with its replicas. Those with equal values count as one.
struct Tile {
  Region region;
  Slice flat;
  std::vector<ShardSum> replicas;

  [[nodiscard]] const ShardSum& replica(std::size_t index) const {
    return replicas[std::min(index, replicas.size() - 1)];
  }
};

/// A whole tensor as the tiles that cover it. Its values are never copied together.
struct Assembly {
  Shape shape;
  std::vector<Tile> tiles;

  [[nodiscard]] std::size_t replica_count() const;
};

[[nodiscard]] std::size_t most_replicas(const std::vector<Assembly>& assemblies);

/// Nothing if the shards do not make up a whole in this way.
[[nodiscard]] std::optional<Assembly> assemble(std::span<const Shard> shards,
                                               const InferredLayout& inferred);

/// Joins assemblies of one shape: as replicas, or as a sum if there are weights.
[[nodiscard]] std::optional<Assembly> merge(std::span<const Assembly> parts,
                                            std::span<const double> weights);

}  // namespace ttrace
