#include "inner_products.h"

#include <algorithm>
#include <cmath>

#include "graph/settings.h"
#include "replicas.h"
#include "translate/dense.h"

namespace ttrace {
namespace {

/// How many roundings a module's own result may be off by.
constexpr double kRoundings = 256;
constexpr double kCurvature = 16;
/// A gradient that changes by this much has jumped at a kink.
constexpr double kJump = 0.01;

/// A tensor and its gradient, as they are and nudged.
using Four = std::array<const Tensor*, 4>;

Prediction inner_product(const std::array<Dense, 4>& four, std::array<double, 2> scales,
                         double precision) {
  double value = 0;
  double jumps = 0;
  std::array<double, 4> squares = {};  // Of the terms, the round-off, the gradient and its change.
  for (std::size_t i = 0; i < four[0].values.size(); ++i) {
    const double change = four[1].values[i] - four[0].values[i];
    const double before = four[2].values[i] / scales[0];
    const double after = four[3].values[i] / scales[1];
    const double mean = (before + after) / 2;
    if (mean == 0 || !std::isfinite(change * mean)) continue;
    value += mean * change;
    const bool jumped = std::abs(after - before) > kJump * std::abs(mean);
    jumps += jumped ? std::abs((after - before) * change) : 0;
    squares = {squares[0] + std::pow(mean * change, 2),
               squares[1] + std::pow(mean * four[0].values[i], 2), squares[2] + (mean * mean),
               squares[3] + std::pow(after - before, 2)};
  }
  const double size = std::sqrt(squares[0]);
  const double bend = squares[2] > 0 ? kCurvature * size * squares[3] / squares[2] : 0;
  return {value, (kRoundings * precision * std::sqrt(squares[1])) + jumps + bend, size};
}

/// By what the recorded gradient exceeds the loss's.
double scale_of(const RunGraph& run, const TensorId& id) {
  if (is_activation(id.role)) return run.info().backward_scale.value_or(1);
  const OptimizerSettings settings = settings_of(run, id);
  const Tensor* norm = run.find({.step = run.step(), .role = Role::grad_norm});
  double clipped = 1;
  if (norm != nullptr && norm->missing().empty() && !settings.find("clips_in_step")) {
    const double size = Dense::of(norm->shards.front()).values.at(0) + 1e-6;
    clipped = std::min(settings.find("max_grad_norm").value_or(size) / size, 1.0);
  }
  return clipped * run.info().loss_scale.value_or(1);
}

/// Each tensor's shard of one rank and microbatch, if all hold the same elements.
std::optional<std::array<Shard, 4>> side_by_side(const Four& four, const Shard& like) {
  std::array<Shard, 4> found;
  for (std::size_t i = 0; i < four.size(); ++i) {
    const auto shard = std::ranges::find_if(four.at(i)->shards, [&](const Shard& other) {
      return other.rank == like.rank && other.microbatch == like.microbatch &&
             other.record->shape == like.record->shape &&
             (!other.record->flat || other.record->range == like.record->range);
    });
    if (shard == four.at(i)->shards.end()) return std::nullopt;
    found.at(i) = *shard;
  }
  return found;
}

std::optional<std::array<Dense, 4>> wholes_of(const Four& four) {
  std::array<Dense, 4> found;
  for (std::size_t i = 0; i < four.size(); ++i) {
    const auto whole = assemble(four.at(i)->shards, {});
    if (!whole || whole->replica_count() > 1 || (i > 0 && whole->shape != found[0].shape))
      return std::nullopt;
    found.at(i) = Dense::of(*whole);
  }
  return found;
}

}  // namespace

Prediction Prediction::plus(const Prediction& other, double factor) const {
  return {value + (factor * other.value), slack + (std::abs(factor) * other.slack),
          std::hypot(size, factor * other.size)};
}

std::optional<Prediction> predict(const CheckInput& in, const Tensor& gradient) {
  TensorId id = gradient.call < 0 ? weight_of(gradient.id) : activation_of(gradient.id);
  id.path = id.path.substr(0, id.path.find('@'));  // A later backward pass through the same tensor.
  const Four four = {in.candidate.find(id), in.reference.find(id), &gradient,
                     in.reference.find(gradient.id)};
  double precision = 0;
  for (const Tensor* tensor : four) {
    if (tensor == nullptr || !is_readable(*tensor)) return std::nullopt;
    precision = std::max(precision, epsilon(tensor->coarsest(&TwinDTypes::precision)));
  }
  const std::array scales = {scale_of(in.candidate, gradient.id),
                             scale_of(in.reference, gradient.id)};
  if (const auto wholes = gradient.call < 0 ? wholes_of(four) : std::nullopt)
    return inner_product(*wholes, scales, precision);

  Prediction sum;
  std::set<std::tuple<int, std::uint64_t, std::uint64_t, std::vector<int>>> seen;
  for (const Shard& shard : gradient.shards) {
    const auto shards = side_by_side(four, shard);
    if (!shards) return std::nullopt;
    const auto& [value, nudged, own, other] = *shards;
    auto part = declared_part(shard);
    if (gradient.call >= 0)
      std::ranges::copy(position_on(in.candidate, shard.rank, NameRole::data),
                        std::back_inserter(part));
    if (!seen.emplace(shard.microbatch, value.record->checksum, own.record->checksum, part).second)
      continue;
    sum = sum.plus(
        inner_product({Dense::of(value), Dense::of(nudged), Dense::of(own), Dense::of(other)},
                      scales, precision));
  }
  return sum;
}

std::pair<Prediction, int> change_of_losses(const CheckInput& in) {
  double precision = epsilon(DType::f64);
  for (const Leak& leak : in.candidate.info().leaks)
    precision = std::max(precision, epsilon(leak.precision));
  Prediction sum;
  std::set<std::pair<std::vector<double>, std::vector<int>>> seen;
  for (const int rank : in.candidate.ranks()) {
    const auto losses = recorded_losses(in.candidate.files()[rank].header());
    const auto nudged = recorded_losses(in.reference.files().at(rank).header());
    if (losses.size() != nudged.size()) return {};
    if (losses.empty() ||
        !seen.emplace(losses, position_on(in.candidate, rank, NameRole::data)).second)
      continue;
    for (std::size_t i = 0; i < losses.size(); ++i) {
      const double change = nudged[i] - losses[i];
      sum = sum.plus({change, 16 * precision * std::abs(losses[i]), std::abs(change)},
                     1 / in.candidate.info().backward_scale.value_or(1));
    }
  }
  return {sum, static_cast<int>(seen.size())};
}

}  // namespace ttrace
