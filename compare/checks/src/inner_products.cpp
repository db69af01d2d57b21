#include "inner_products.h"

#include <algorithm>
#include <cmath>

#include "graph/settings.h"
#include "replicas.h"
#include "translate/dense.h"
#include "ttrace/run.h"

namespace ttrace {
namespace {

/// How many roundings a module's own result may be off by.
constexpr double kRoundings = 256;
constexpr double kCurvature = 16;
/// A gradient that changes by this much has jumped at a kink.
constexpr double kJump = 0.01;

/// A tensor and its gradient, as they are and nudged, and then the tensor faintly nudged, if known.
using Operands = std::vector<const Tensor*>;

/// The part of a faint change that the full change does not predict. That may have crossed a kink.
double round_off(double faint_change, double change) {
  return std::min(std::abs(faint_change - (Run::kFaintNudge * change)), std::abs(faint_change));
}

Prediction inner_product(const std::vector<Dense>& operands, std::array<double, 2> scales,
                         double precision) {
  double value = 0;
  double jumps = 0;
  double noise = 0;
  double faint = 0;
  std::array<double, 4> squares = {};  // Of the terms, the round-off, the gradient and its change.
  for (std::size_t i = 0; i < operands[0].values.size(); ++i) {
    const double change = operands[1].values[i] - operands[0].values[i];
    const double before = operands[2].values[i] / scales[0];
    const double after = operands[3].values[i] / scales[1];
    const double mean = (before + after) / 2;
    if (mean == 0 || !std::isfinite(change * mean)) continue;
    value += mean * change;
    if (operands.size() > 4) {
      const double faint_change = operands[4].values[i] - operands[0].values[i];
      noise += std::pow(mean * round_off(faint_change, change), 2);
      faint += before * faint_change;
    }
    const bool jumped = std::abs(after - before) > kJump * std::abs(mean);
    jumps += jumped ? std::abs((after - before) * change) : 0;
    squares = {squares[0] + std::pow(mean * change, 2),
               squares[1] + std::pow(mean * operands[0].values[i], 2), squares[2] + (mean * mean),
               squares[3] + std::pow(after - before, 2)};
  }
  const double size = std::sqrt(squares[0]);
  const double bend = squares[2] > 0 ? kCurvature * size * squares[3] / squares[2] : 0;
  return {value, (kRoundings * precision * std::sqrt(squares[1])) + jumps + bend, size,
          std::sqrt(noise), faint};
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
std::optional<std::vector<Shard>> side_by_side(const Operands& operands, const Shard& like) {
  std::vector<Shard> found(operands.size());
  for (std::size_t i = 0; i < operands.size(); ++i) {
    const auto shard = std::ranges::find_if(operands.at(i)->shards, [&](const Shard& other) {
      return other.rank == like.rank && other.microbatch == like.microbatch &&
             other.record->shape == like.record->shape &&
             (!other.record->flat || other.record->range == like.record->range);
    });
    if (shard == operands.at(i)->shards.end()) return std::nullopt;
    found.at(i) = *shard;
  }
  return found;
}

std::optional<std::vector<Dense>> wholes_of(const Operands& operands) {
  std::vector<Dense> found(operands.size());
  for (std::size_t i = 0; i < operands.size(); ++i) {
    const auto whole = assemble(operands.at(i)->shards, {});
    if (!whole || whole->replica_count() > 1 || (i > 0 && whole->shape != found[0].shape))
      return std::nullopt;
    found.at(i) = Dense::of(*whole);
  }
  return found;
}

}  // namespace

Prediction Prediction::plus(const Prediction& other, double factor) const {
  return {value + (factor * other.value), slack + (std::abs(factor) * other.slack),
          std::hypot(size, factor * other.size), std::hypot(noise, factor * other.noise),
          faint + (factor * other.faint)};
}

std::optional<Prediction> predict(const CheckInput& in, const Tensor& gradient) {
  TensorId id = gradient.call < 0 ? weight_of(gradient.id) : activation_of(gradient.id);
  id.path = id.path.substr(0, id.path.find('@'));  // A later backward pass through the same tensor.
  Operands operands = {in.candidate.find(id), in.reference.find(id), &gradient,
                       in.reference.find(gradient.id)};
  if (in.faintly_nudged != nullptr) operands.push_back(in.faintly_nudged->find(id));
  double precision = 0;
  for (const Tensor* tensor : operands) {
    if (tensor == nullptr || !is_readable(*tensor)) return std::nullopt;
    precision = std::max(precision, epsilon(tensor->coarsest(&TwinDTypes::precision)));
  }
  const std::array scales = {scale_of(in.candidate, gradient.id),
                             scale_of(in.reference, gradient.id)};
  if (const auto wholes = gradient.call < 0 ? wholes_of(operands) : std::nullopt)
    return inner_product(*wholes, scales, precision);

  Prediction sum;
  std::set<std::tuple<int, std::uint64_t, std::uint64_t, std::vector<int>>> seen;
  for (const Shard& shard : gradient.shards) {
    const auto shards = side_by_side(operands, shard);
    if (!shards) return std::nullopt;
    const Shard& value = shards->at(0);
    const Shard& own = shards->at(2);
    auto part = declared_part(shard);
    if (gradient.call >= 0)
      std::ranges::copy(position_on(in.candidate, shard.rank, NameRole::data),
                        std::back_inserter(part));
    if (!seen.emplace(shard.microbatch, value.record->checksum, own.record->checksum, part).second)
      continue;
    std::vector<Dense> dense;
    for (const Shard& each : *shards) dense.push_back(Dense::of(each));
    sum = sum.plus(inner_product(dense, scales, precision));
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
    const auto faint = in.faintly_nudged != nullptr
                           ? recorded_losses(in.faintly_nudged->files().at(rank).header())
                           : std::vector<double>();
    if (losses.empty() ||
        !seen.emplace(losses, position_on(in.candidate, rank, NameRole::data)).second)
      continue;
    for (std::size_t i = 0; i < losses.size(); ++i) {
      const double change = nudged[i] - losses[i];
      const double faint_change = i < faint.size() ? faint[i] - losses[i] : 0;
      // One sample of the round-off may be small by chance.
      const double noise = 8 * round_off(faint_change, change);
      sum = sum.plus(
          {change, 16 * precision * std::abs(losses[i]), std::abs(change), noise, faint_change},
          1 / in.candidate.info().backward_scale.value_or(1));
    }
  }
  return {sum, static_cast<int>(seen.size())};
}

}  // namespace ttrace
