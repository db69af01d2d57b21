#include "tolerance/gradient_factor.h"

#include <algorithm>
#include <cmath>
#include <set>

namespace ttrace {
namespace {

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

double ratio_of_loss_scales(const Correspondence& runs) {
  return runs.candidate.info().backward_scale.value_or(1) /
         runs.reference.info().backward_scale.value_or(1);
}

}  // namespace

double usual_gradient_factor(const Correspondence& runs) {
  return ratio_of_loss_scales(runs) * runs.samples.candidate.replicas /
         runs.samples.reference.replicas;
}

double nearest_gradient_factor(const Correspondence& runs, int output_slices, double seen) {
  const RunGraph& reference = runs.reference;
  const RunGraph& candidate = runs.candidate;
  const SampleMap& samples = runs.samples;
  double best = usual_gradient_factor(runs);
  if (!(seen > 0) || !std::isfinite(seen)) return best;
  // The mask that says which tokens count never passes through a module.
  if (reference.info().defers_loss_reduction != candidate.info().defers_loss_reduction) return seen;
  // An FP16 loss scale that a script applies by hand is not on record.
  const bool any_power_of_two =
      (!reference.info().backward_scale || !candidate.info().backward_scale) &&
      (reference.coarsest_dtype(true) == DType::f16 ||
       candidate.coarsest_dtype(true) == DType::f16);
  // Runs that split their batch alike have no reason to differ.
  const bool alike = samples.same_microbatches &&
                     samples.candidate.replicas == samples.reference.replicas &&
                     samples.candidate.slices * output_slices == samples.reference.slices;
  double gap = 0.1;
  for (const double ours : deferred_divisors(samples.reference, 1)) {
    for (const double theirs : deferred_divisors(samples.candidate, output_slices)) {
      double factor = ratio_of_loss_scales(runs) * theirs / ours;
      if (any_power_of_two) factor *= std::exp2(std::round(std::log2(seen / factor)));
      const double off = std::abs(std::log(seen / factor));
      if (!(off < gap) || (alike && theirs != ours)) continue;
      gap = off;
      best = factor;
    }
  }
  return best;
}

std::vector<double> second_gradient_factors(const SampleMap& samples) {
  const double ratio = static_cast<double>(samples.candidate.replicas) / samples.reference.replicas;
  return ratio == 1 ? std::vector<double>() : std::vector{1.0, ratio, 1 / ratio};
}

}  // namespace ttrace
