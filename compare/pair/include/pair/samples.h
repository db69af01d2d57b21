#pragma once

#include "graph/assembly.h"

namespace ttrace {

/// One microbatch as one data-parallel replica ran it.
struct Microbatch {
  std::vector<int> stage_ranks;
  std::int64_t rows = 1;     ///< Its batch size.
  std::int64_t length = 0;   ///< Its sequence length; 0 if its input has no such dim.
  std::int64_t targets = 0;  ///< Labels that count, or else all positions.
};

/// A row of a batch, without its padding; or one document of a packed row.
struct Sample {
  std::size_t microbatch = 0;  ///< An index into `Batches::microbatches`.
  std::int64_t row = 0;
  Slice span;
  std::uint64_t key = 0;     ///< Hashes its part of the model's first input.
  std::uint64_t labels = 0;  ///< Hashes its labels, to tell equal samples apart.
  std::uint64_t rest = 0;    ///< Hashes its row of every other input, likewise.
  std::uint64_t padded = 0;  ///< Hashes its row of the first input, with any padding.
};

/// How one run split its global batch over microbatches and ranks.
struct Batches {
  std::vector<Microbatch> microbatches;
  std::vector<Sample> samples;
  std::map<std::pair<int, int>, std::size_t> microbatch_of;  ///< By stage rank and its microbatch.
  int replicas = 1;                                          ///< The data-parallel size.
  int slices = 1;       ///< Over how many ranks each sample is spread.
  bool ragged = false;  ///< Some rows are padded or packed.

  /// Whether two shards of activations are known to hold the same samples, or known not to.
  [[nodiscard]] std::optional<bool> share_samples(const Shard& a, const Shard& b) const;
  /// The tensor's shards for each microbatch.
  [[nodiscard]] std::vector<std::vector<Shard>> group(const Tensor& tensor) const;
};

/// Which sample of the candidate is which of the reference, by their content.
struct SampleMap {
  Batches reference;
  Batches candidate;
  std::vector<std::pair<Sample, Sample>> pairs;  ///< The reference's, then the candidate's.
  /// If both runs made the same batches: the candidate's microbatch for each of the reference's.
  std::optional<std::vector<std::size_t>> same_microbatches;
  /// If one run cuts each of the other's microbatches into consecutive parts.
  struct Nesting {
    bool candidate_cuts = true;
    std::vector<std::vector<std::size_t>> parts;  ///< For each uncut microbatch, in order.
  };
  std::optional<Nesting> nesting;
  std::vector<Sample> lost;   ///< Of the reference, with no partner.
  std::vector<Sample> extra;  ///< Of the candidate, with no partner.
  int repeated = 0;           ///< How many of the extra ones equal a sample that has a partner.

  [[nodiscard]] bool complete() const { return lost.empty() && extra.empty(); }
};

[[nodiscard]] SampleMap match_samples(const RunGraph& reference, const RunGraph& candidate);

/// The first input of the first call: what a sample is known by. Null if there is none.
[[nodiscard]] const Tensor* first_input(const RunGraph& graph);

}  // namespace ttrace
