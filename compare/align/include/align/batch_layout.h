#pragma once

#include <set>

#include "pair/alignment.h"
#include "pair/samples.h"

namespace ttrace {

/// Where the batch lies in an activation: the one axis that ranks and microbatches share.
struct BatchLayout {
  enum class Kind : std::uint8_t {
    direct,        ///< Both runs made the same batches, so it does not matter.
    batch_major,   ///< `dim` is the batch, or the batch times something, such as heads or tokens.
    batch_minor,   ///< `dim` is something times the batch.
    concatenated,  ///< Along `dim`, each sample has a length of its own, as a graph has edges.
    same,          ///< The tensor does not depend on the batch.
    sum,           ///< It is a sum over the batch, or a mean, by samples or by targets.
    sample_mean,
    target_mean,
  };

  Kind kind = Kind::direct;
  std::size_t dim = 0;
  /// The dim that counts positions, if padding or other documents are to be left out. It is `dim`
  /// if that is the batch and the positions merged.
  std::optional<std::size_t> positions;
  /// Each microbatch is padded to its own longest sample along some other dim, such as a decoder's
  /// positions. What both runs have of it is compared.
  bool trimmed = false;
};

/// The sizes that one dim has in the reference and in the candidate, where one is padded.
using Paddings = std::set<std::pair<std::int64_t, std::int64_t>>;

/// The layouts to try on a tensor, the simplest first.
[[nodiscard]] std::vector<BatchLayout> batch_layouts(const SampleMap& samples, std::size_t dims);

/// Pairs each assembly with the other run's of the same index. Nothing if their shapes differ.
[[nodiscard]] std::optional<Alignment> pair_in_order(std::vector<Assembly> reference,
                                                     std::vector<Assembly> candidate,
                                                     const Paddings& paddings);

/// Pairs the assemblies of each run's microbatches. Nothing if their shapes do not allow it.
[[nodiscard]] std::optional<Alignment> pair_microbatches(const SampleMap& samples,
                                                         const BatchLayout& layout,
                                                         std::vector<Assembly> reference,
                                                         std::vector<Assembly> candidate,
                                                         const Paddings& paddings);

}  // namespace ttrace
