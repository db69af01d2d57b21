#include "sensitivity.h"

#include <algorithm>

namespace ttrace {
namespace {

/// With this much noise, a doubled tensor might pass.
constexpr double kNoisy = 0.5;
/// A gross fault scales a tensor by a quarter, or adds as much as it had.
constexpr double kGrossScale = 0.25;
constexpr double kGrossError = 1;
/// Much of an update to 16-bit weights is rounded away. There, the gross fault is to skip it,
/// and updates that come out nearly the same rule that out under any bound.
constexpr double kGrossUpdate = 1;

/// The smallest faults that would have shown in some tensors, each with its weight in a median.
struct Bounds {
  std::vector<std::pair<double, double>> errors;
  std::vector<std::pair<double, double>> scales;

  void add(double error, double scale, double weight) {
    errors.emplace_back(error, weight);
    scales.emplace_back(scale, weight);
  }
};

double median(std::vector<std::pair<double, double>>& values) {
  std::ranges::sort(values);
  double rest = 0;
  for (const auto& [value, weight] : values) rest += weight / 2;
  for (const auto& [value, weight] : values) {
    rest -= weight;
    if (rest < 0) return value;
  }
  return values.back().first;
}

double widest_usual_bound(DType dtype) {
  if (size_of(dtype) == 1) return 0.35;
  if (dtype == DType::f64) return 1e-7;
  return epsilon(dtype) > epsilon(DType::f32) ? 0.1 : 0.001;
}

}  // namespace

Sensitivity sensitivity_of(const std::vector<ComparedTensor>& compared) {
  Sensitivity found;
  Bounds clear;
  std::map<int, std::vector<std::pair<double, double>>> measured;  // Of the updates, by step.
  std::map<std::pair<Phase, int>, Bounds> by_phase;
  for (const ComparedTensor& tensor : compared) {
    const Statistics& s = tensor.statistics;
    const bool is_update = tensor.id.role == Role::update;
    if (!tensor.matches || tensor.phase == Phase::setup || s.reference_norm == 0 ||
        (tensor.phase == Phase::optimizer && !is_update))
      continue;
    // A floor that stood in for the norm widens the tolerance by as much.
    const double floor = s.error > 0 ? s.difference_norm / s.error / s.reference_norm : 1;
    const double error =
        std::min(tensor.tolerance.error * floor, tensor.formula_bound.value_or(INFINITY));
    const double scale = std::min(tensor.tolerance.gain * floor * floor, error);
    // Most of an optimizer's work is on the large parameters.
    if (error > 0 && !is_pseudo_module(tensor.id.module))
      by_phase[{tensor.phase, tensor.id.step}].add(error, scale,
                                                   is_update ? static_cast<double>(s.count) : 1);
    if (is_update) {
      measured[tensor.id.step].emplace_back(s.error, static_cast<double>(s.count));
      continue;
    }
    if (scale >= kNoisy) {
      found.noisy.push_back(tensor.id);
    } else {
      clear.add(error, scale, 1);
    }
  }
  for (auto& [key, bounds] : by_phase) {
    const PhaseSensitivity step{key.first, key.second, median(bounds.errors),
                                median(bounds.scales)};
    if (found.phases.empty() || found.phases.back().phase != step.phase)
      found.phases.push_back(step);
    PhaseSensitivity& widest = found.phases.back();
    if (step.error > widest.error) widest = {step.phase, step.step, step.error, widest.scale};
    widest.scale = std::max(widest.scale, step.scale);
  }
  for (auto& [step, errors] : measured)
    found.update_error = std::max(found.update_error, median(errors));
  if (clear.scales.empty()) return found;
  found.error = std::ranges::max(clear.errors).first;
  found.scale = std::ranges::max(clear.scales).first;
  found.typical_error = median(clear.errors);
  found.typical_scale = median(clear.scales);
  return found;
}

std::optional<Evidence> too_weak(const Report& report) {
  // Drift from steps that were not traced may be a fault's own work, so it may widen little.
  const bool unseen_drift = !report.compared.empty() && report.compared.front().id.step > 0 &&
                            report.allowances.contains(Allowance::drift);
  for (const PhaseSensitivity& phase : report.sensitivity.phases) {
    const bool late = unseen_drift && phase.phase != Phase::optimizer &&
                      phase.error > widest_usual_bound(report.dtype);
    const bool shows_gross =
        phase.phase == Phase::optimizer
            ? phase.scale < kGrossUpdate || report.sensitivity.update_error < kGrossUpdate / 2
            : phase.scale < kGrossScale && phase.error < kGrossError;
    if (shows_gross && !late) continue;
    const Evidence way_out = report.isolated || !report.can_substitute
                                 ? Evidence{"check-in-fp32",
                                            {{"isolated", report.isolated},
                                             {"optimizer", phase.phase == Phase::optimizer}}}
                                 : Evidence{"check-in-isolation"};
    return Evidence{"weak-phase",
                    {{"phase", phase.phase},
                     {"step", phase.step},
                     {"scale", 100 * phase.scale},
                     {"error", 100 * phase.error},
                     {"late", late},
                     {"way_out", way_out}}};
  }
  return std::nullopt;
}

bool has_wide_bounds(const Report& report) {
  return std::ranges::any_of(report.sensitivity.phases, [&](const PhaseSensitivity& phase) {
    return phase.phase != Phase::optimizer && phase.error > widest_usual_bound(report.dtype);
  });
}

}  // namespace ttrace
