#pragma once

#include "align/comparison.h"
#include "pair/correspondence.h"

namespace ttrace {

enum class Search : std::uint8_t {
  thorough,
  /// Tries one layout. For tensors downstream of a fault, which none will fit.
  quick,
  /// Takes what fitted this kind of tensor before, or else the closest. For a follow-up run.
  layout,
  /// Tries only what a few rows support. For two tensors that may be unrelated.
  likely,
  /// Accepts none early, and so finds the closest. For a tensor whose scale is not yet known.
  closest,
  /// Also tries the sums and means that a correct run cannot have, to name a cause.
  diagnosis,
};

/// Finds out where shards lie by trying the layouts that their shapes allow. It changes nothing:
/// the caller adds to the `LayoutMap` what it wants to be tried first next time.
class Aligner {
 public:
  Aligner(const Correspondence& runs, const LayoutMap& known, Executor& executor)
      : samples_(runs.samples),
        list_items_(runs.list_items),
        rules_(runs.rules),
        known_(known),
        executor_(executor) {}

  /// Nothing if the shapes rule the layout out.
  [[nodiscard]] std::optional<Alignment> align(const TensorPair& pair,
                                               const PairLayout& layout) const;
  /// The same, measured.
  [[nodiscard]] std::optional<Comparison> compare(const TensorPair& pair,
                                                  const PairLayout& layout) const;
  /// The first layout under which the error is well within the pair's tolerance. If there is none,
  /// the one that comes closest, a scale factor aside.
  [[nodiscard]] std::optional<Comparison> search(const TensorPair& pair, Search mode) const;

  /// The candidate's layout as a report lists it, with where each part comes from.
  [[nodiscard]] std::string label(const TensorPair& pair, const PairLayout& layout) const;

 private:
  /// The shards of each microbatch.
  using Groups = std::vector<std::vector<Shard>>;

  [[nodiscard]] bool is_list_item(const TensorPair& pair) const {
    return pair.rows == nullptr && list_items_.contains(pair.reference);
  }
  [[nodiscard]] Groups group(const TensorPair& pair, bool of_reference) const;
  [[nodiscard]] std::optional<Alignment> link(const TensorPair& pair, const BatchLayout& batch,
                                              std::vector<Assembly> reference,
                                              std::vector<Assembly> candidate) const;
  /// All that the shapes allow, the simplest first.
  [[nodiscard]] std::vector<PairLayout> possible_layouts(const TensorPair& pair, Search mode) const;

  const SampleMap& samples_;
  const std::map<const Tensor*, Correspondence::ListItem>& list_items_;
  const Rules& rules_;
  const LayoutMap& known_;
  Executor& executor_;
};

}  // namespace ttrace
