#pragma once

#include "pair/correspondence.h"
#include "translate/rows.h"

/// Finds out which weights of a port are which of the reference.
namespace ttrace {

/// The weights of one step of both runs, in the order of their use.
struct Weights {
  Weights(const RunGraph& reference_run, const RunGraph& candidate_run, const Rules& rules);

  [[nodiscard]] static const Tensor* find(const std::vector<const Tensor*>& weights,
                                          const std::string& name);

  const RunGraph& reference;
  const RunGraph& candidate;
  Shapes shapes;
  std::vector<const Tensor*> ours;
  std::vector<const Tensor*> theirs;
};

[[nodiscard]] inline bool is_matrix(const Tensor* weight) {
  return weight->shard_shape().size() > 1;
}

/// The wholes that a tensor's shards may make up, those with the fewest differing replicas first.
[[nodiscard]] std::vector<Assembly> possible_wholes(const Tensor& tensor);

/// The names on each side that these conversions have taken.
struct Taken {
  explicit Taken(const std::vector<Conversion>& conversions);

  std::set<std::string> ours;
  std::set<std::string> theirs;
};

/// Adds the candidate's matrices whose rows or columns the reference has.
void pair_matrices_by_value(const Weights& weights, std::vector<Conversion>& conversions);

/// A row of the reference, by the index of its weight.
struct FoundRow {
  int weight = -1;
  bool transposed = false;
  std::int64_t row = 0;

  friend bool operator==(const FoundRow&, const FoundRow&) = default;
};

/// The shortest description of these rows: groups and interleaved heads, where it has those.
[[nodiscard]] Conversion describe_rows(const Weights& weights, const std::vector<FoundRow>& rows);

/// Maps each kind of weight in the same way in all layers, but for the first `fixed` conversions.
/// `first_wrong` is asked only to break a tie. It names the first module whose result differs.
[[nodiscard]] Translation agree_across_layers(const Weights& weights,
                                              std::vector<Conversion> conversions,
                                              std::size_t fixed,
                                              const std::function<std::string()>& first_wrong);

/// Adds the weights that values cannot identify, such as norms and biases, by their place.
void pair_the_rest(const Weights& weights, std::vector<Conversion>& conversions);

/// The candidate's tensors of parameters, in the reference's names and shapes.
[[nodiscard]] std::deque<Tensor> translate_parameters(const Weights& weights, const Shapes& shapes,
                                                      const std::vector<Conversion>& conversions);

}  // namespace ttrace
