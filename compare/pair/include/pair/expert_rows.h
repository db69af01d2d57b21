#pragma once

#include "pair/alignment.h"

namespace ttrace {

/// Pairs the rows of a call that gets routed tokens and not whole samples, as an expert does.
/// A row is known by its content, so this needs no knowledge of the dispatcher.
class ExpertRows {
 public:
  /// Nothing unless both calls' first inputs are matrices of one width, and each row has a partner.
  [[nodiscard]] static std::optional<ExpertRows> match(const CallNode& reference,
                                                       const CallNode& candidate);

  /// The tensor's shards for each set of rows that is not empty.
  [[nodiscard]] std::vector<std::vector<Shard>> group(const Tensor& tensor,
                                                      bool of_reference) const;
  /// Nothing unless dim 0 of each assembly counts those rows.
  [[nodiscard]] std::optional<Alignment> pair(const std::vector<Assembly>& reference,
                                              const std::vector<Assembly>& candidate) const;

 private:
  struct Sets {
    std::map<std::pair<int, int>, std::size_t> of;  ///< By rank and microbatch.
    std::vector<std::int64_t> rows;
  };

  static Sets find_sets(const Tensor& input);

  Sets reference_;
  Sets candidate_;
  std::map<std::pair<std::size_t, std::size_t>, std::vector<IndexRange>> pairs_;
};

}  // namespace ttrace
