// Replicas that are really the terms of a sum.
#include <Eigen/Cholesky>
#include <algorithm>

#include "causes/causes.h"

namespace ttrace {
namespace {

constexpr std::size_t kMaxReplicas = 16;

Alignment with_replicas_summed(Alignment alignment, std::span<const double> weights) {
  for (Assembly& assembly : alignment.candidate) {
    for (Tile& tile : assembly.tiles) {
      ShardSum sum;
      for (std::size_t replica = 0; replica < weights.size(); ++replica) {
        if (weights[replica] != 0) sum.add(tile.replica(replica), weights[replica]);
      }
      tile.replicas = {std::move(sum)};
    }
  }
  return alignment;
}

/// The weights with which the replicas' sum comes closest to the reference, by least squares.
/// Empty if there are too few or too many replicas.
std::vector<double> best_weights(const Symptom& symptom) {
  const std::size_t count = most_replicas(symptom.alignment.candidate);
  if (count < 2 || count > kMaxReplicas) return {};
  const auto size = static_cast<Eigen::Index>(count);
  const auto measured = [&](Eigen::Index i, Eigen::Index j) {
    std::vector<double> weights(count);
    weights[static_cast<std::size_t>(i)] = weights[static_cast<std::size_t>(j)] = 1;
    const Alignment sum = with_replicas_summed(symptom.alignment, weights);
    return measure(symptom.in.executor, sum, symptom.pair.options).front().statistics;
  };
  // Inner products follow from norms: 2 <a, b> = |a + b|^2 - |a|^2 - |b|^2.
  const auto square = [](double norm) { return norm * norm; };
  Eigen::MatrixXd gram(size, size);
  Eigen::VectorXd target(size);
  for (Eigen::Index i = 0; i < size; ++i) {
    const Statistics s = measured(i, i);
    gram(i, i) = square(s.candidate_norm);
    target(i) = (gram(i, i) + square(s.reference_norm) - square(s.difference_norm)) / 2;
    for (Eigen::Index j = 0; j < i; ++j) {
      gram(i, j) = gram(j, i) =
          (square(measured(i, j).candidate_norm) - gram(i, i) - gram(j, j)) / 2;
    }
  }
  const Eigen::VectorXd solution = gram.ldlt().solve(target);
  if (!solution.allFinite() || solution.isZero(0)) return {};
  return {solution.begin(), solution.end()};
}

Explanation missing_reduction(const Symptom& symptom, const Alignment& summed, bool mean,
                              const std::vector<double>& weights) {
  const auto ranks = summed_ranks(summed);
  return {Cause::missing_reduction,
          Evidence{"missing-reduction",
                   {{"ranks", ranks},
                    {"tensor", symptom.id},
                    {"how", weights.empty() ? Evidence{"plain-sum", {{"mean", mean}}}
                                            : Evidence{"weighted-sum", {{"weights", weights}}}},
                    {"axis", axis_of_group(symptom.in.candidate, ranks)}}}};
}

/// Clipping or averaging after a missing reduction scales each rank's term.
std::optional<Explanation> test_weighted_sum(const Symptom& symptom) {
  const auto weights = best_weights(symptom);
  if (weights.empty() || symptom.s.count < 8 * std::ssize(weights)) return std::nullopt;
  const auto [least, most] = std::ranges::minmax(weights);
  const Alignment sum = with_replicas_summed(symptom.alignment, weights);
  // Replicas that differ by a factor alone can be combined into anything.
  const auto is_scaled = [&](const ReplicaDifference& replica) {
    return replica.statistics.angle < symptom.comparison.tolerance.error;
  };
  if (least < most / 4 || summed_ranks(sum).size() < 2 ||
      std::ranges::any_of(symptom.comparison.replicas, is_scaled) || !symptom.matches_as(sum))
    return std::nullopt;
  return missing_reduction(symptom, sum, false, weights);
}

}  // namespace

std::optional<Explanation> test_missing_reduction(const Symptom& symptom) {
  const Role role = symptom.id.role;
  if (role == Role::weight || role > Role::gradient || symptom.pair.candidate->ranks().size() < 2 ||
      !symptom.has_differing_replicas())
    return std::nullopt;
  const auto summed = symptom.in.aligner.search(symptom.pair, Search::diagnosis);
  if (!summed || !symptom.is_explained_by(summed) || !summed->layout.candidate.partial())
    return test_weighted_sum(symptom);
  const auto is_mean = [](const auto& factor) { return factor.split.kind == Split::Kind::mean; };
  return missing_reduction(symptom, summed->alignment,
                           std::ranges::any_of(summed->layout.candidate.factors, is_mean), {});
}

}  // namespace ttrace
