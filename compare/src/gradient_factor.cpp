#include "gradient_factor.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <set>

namespace ttrace {
namespace {

constexpr double kNear = 0.1;

/// What a run may divide by only after its backward passes, in every combination.
std::set<double> deferred_divisors(const Batches& batches, int output_slices) {
  double samples = 0;
  double targets = 0;
  double positions = 0;
  for (const Cell& cell : batches.cells) {
    samples += static_cast<double>(cell.rows);
    targets += static_cast<double>(cell.targets);
    positions += static_cast<double>(cell.rows * cell.length);
  }
  const double replicas = batches.replicas;
  const double microbatches = static_cast<double>(batches.cells.size()) / replicas;
  std::set<double> divisors = {1, samples, targets, positions};
  for (const double spread : {1, batches.slices, output_slices}) {
    for (const double count : {1.0, replicas, microbatches, replicas * microbatches})
      divisors.insert(spread * count);
  }
  divisors.erase(0);
  return divisors;
}

std::optional<double> scale_named(const Catalog& catalog, const std::string& fact) {
  const double scale = std::strtod(catalog.fact(fact).c_str(), nullptr);
  return scale > 0 && std::isfinite(scale) ? std::optional(scale) : std::nullopt;
}

/// What the loss was multiplied by. A scaler may divide it out before the optimizer sees anything.
std::optional<double> backward_scale(const Catalog& catalog) {
  const auto scale = scale_named(catalog, "backward_scale");
  return scale ? scale : scale_named(catalog, "loss_scale");
}

double scale_ratio(const Catalog& reference, const Catalog& candidate) {
  return backward_scale(candidate).value_or(1) / backward_scale(reference).value_or(1);
}

}  // namespace

double loss_scale(const Catalog& catalog) { return scale_named(catalog, "loss_scale").value_or(1); }

GradientFactors::GradientFactors(const Catalog& reference, const Catalog& candidate,
                                 const SampleMap& samples, int output_slices, bool has_float16)
    : usual_(scale_ratio(reference, candidate) * samples.candidate.replicas /
             samples.reference.replicas),
      // A scale that a script applies by hand is not on record.
      any_power_of_two_(has_float16 && (!backward_scale(reference) || !backward_scale(candidate))),
      // The mask that says which tokens count never passes through a module.
      any_count_(reference.fact("loss_reduction") != candidate.fact("loss_reduction")) {
  const double scales = scale_ratio(reference, candidate);
  const auto theirs = deferred_divisors(samples.candidate, output_slices);
  for (const double ours : deferred_divisors(samples.reference, 1)) {
    for (const double divisor : theirs) {
      // Runs that deal out their samples alike have no reason to differ.
      const bool alike = samples.partners &&
                         samples.candidate.replicas == samples.reference.replicas &&
                         samples.candidate.slices * output_slices == samples.reference.slices;
      if (!alike || divisor == ours) factors_.push_back(scales * divisor / ours);
    }
  }
}

double GradientFactors::explain(double seen) const {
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
