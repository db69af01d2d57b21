#pragma once

#include <span>

#include "catalog.h"

namespace ttrace {

/// How much of a declared layout counts. A rule replaces it, and a diagnosis doubts its replicas.
enum class Trust : std::uint8_t { all, all_but_replicas, nothing };

/// An inferred layout. The ranks that a declared layout leaves indistinguishable are numbered in
/// order and read as a mesh, outermost axis first. No factors means that they are replicas.
struct Guess {
  struct Factor {
    int size = 1;
    Split split;

    friend auto operator<=>(const Factor&, const Factor&) = default;
  };

  std::vector<Factor> factors;
  /// The number of each lane, if it is not to follow from the shards at hand. A parameter's
  /// optimizer state may lie on fewer ranks than its value.
  std::map<int, int> positions;
  Trust trust = Trust::all;

  [[nodiscard]] bool partial() const;
};

/// Numbers the lanes that share their declared coordinates.
[[nodiscard]] std::map<int, int> free_positions(std::span<const Shard> shards,
                                                Trust trust = Trust::all);
[[nodiscard]] int count_positions(const std::map<int, int>& positions);

struct Term {
  Shard shard;
  double weight = 1;
};

/// One version of a part of the whole: a shard, or the sum of several.
struct Piece {
  std::vector<Term> terms;
  std::vector<Shard> holders;  ///< All that hold these very values, or a part in their sum.

  void add(const Piece& other, double weight);
  /// Widens `out.size()` elements from an index of the flattened shard on, times `scale`.
  void read(std::int64_t index, double scale, std::span<double> out) const;
};

/// A part of the whole, with each version of it that some replica holds.
struct Slot {
  Region region;
  Slice flat;
  std::vector<Piece> versions;

  [[nodiscard]] const Piece& version(std::size_t copy) const {
    return versions[std::min(copy, versions.size() - 1)];
  }
};

/// A whole tensor that is never built.
struct Assembly {
  Shape shape;
  std::vector<Slot> slots;

  [[nodiscard]] std::size_t copies() const;
};

/// Nothing if the shards do not make up a whole in this way.
[[nodiscard]] std::optional<Assembly> assemble(std::span<const Shard> shards, const Guess& guess);

/// Joins assemblies of one shape: as replicas, or as a sum if there are weights.
[[nodiscard]] std::optional<Assembly> merge(std::span<const Assembly> parts,
                                            std::span<const double> weights);

}  // namespace ttrace
