#include "tolerance/gradient_factor.h"

#include <algorithm>
#include <cmath>
#include <set>

namespace ttrace {
namespace {

constexpr double kNear = 0.1;

/// What a run may divide by only after its backward passes, in every combination.
std::set<double> deferred_divisors(const Batches& batches, int output_slices) {
  double samples = 0;
  double targets = 0;
  double positions = 0;
  for (const Microbatch& microbatch : batches.microbatches) {
    samples += static_cast<double>(microbatch.rows);
    targets += static_cast<double>(microbatch.targets);
    positions += static_cast<double>(microbatch.rows * microbatch.length);
  }
  const double replicas = batches.replicas;
  const double each = static_cast<double>(batches.microbatches.size()) / replicas;
  std::set<double> divisors = {1, samples, targets, positions};
  for (const double spread : {1, batches.slices, output_slices}) {
    for (const double count : {1.0, replicas, each, replicas * each})
      divisors.insert(spread * count);
  }
  divisors.erase(0);
  return divisors;
}

}  // namespace

GradientFactors::GradientFactors(const Correspondence& runs, int output_slices) {
  const SampleMap& samples = runs.samples;
  const RunInfo& reference = runs.reference.info();
  const RunInfo& candidate = runs.candidate.info();
  const double scales = candidate.backward_scale.value_or(1) / reference.backward_scale.value_or(1);
  usual_ = scales * samples.candidate.replicas / samples.reference.replicas;
  // A scale that a script applies by hand is not on record.
  any_power_of_two_ = (!reference.backward_scale || !candidate.backward_scale) &&
                      (runs.reference.coarsest_dtype(true) == DType::f16 ||
                       runs.candidate.coarsest_dtype(true) == DType::f16);
  // The mask that says which tokens count never passes through a module.
  any_count_ = reference.defers_loss_reduction != candidate.defers_loss_reduction;
  // Runs that split their batch alike have no reason to differ.
  const bool alike = samples.same_microbatches &&
                     samples.candidate.replicas == samples.reference.replicas &&
                     samples.candidate.slices * output_slices == samples.reference.slices;
  const auto theirs = deferred_divisors(samples.candidate, output_slices);
  for (const double ours : deferred_divisors(samples.reference, 1)) {
    for (const double divisor : theirs) {
      if (!alike || divisor == ours) factors_.push_back(scales * divisor / ours);
    }
  }
}

double GradientFactors::nearest(double seen) const {
  if (!(seen > 0) || !std::isfinite(seen)) return usual_;
  if (any_count_) return seen;
  double best = usual_;
  double gap = kNear;
  for (double factor : factors_) {
    if (any_power_of_two_) factor *= std::exp2(std::round(std::log2(seen / factor)));
    if (const double off = std::abs(std::log(seen / factor)); off < gap) {
      gap = off;
      best = factor;
    }
  }
  return best;
}

}  // namespace ttrace
