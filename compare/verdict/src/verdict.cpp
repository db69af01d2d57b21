#include "verdict/verdict.h"

#include <algorithm>

namespace ttrace {
namespace {

/// With this much noise, a doubled tensor might pass.
constexpr double kNoisy = 0.5;

/// Only a gradient can show that what the candidate lacks of a parameter is mere padding.
bool lacks_part_of_weight(const CheckInput& in, const TensorResult& result) {
  const TensorId& id = result.id();
  if (id.role != Role::weight ||
      !in.results.layouts.padded_parameters.contains(parameter_name(id)) ||
      in.results.statistics(id, Role::gradient) != nullptr) {
    return false;
  }
  const Alignment alignment = in.alignment(result);
  return element_count(alignment.reference.front().shape) >
         element_count(alignment.candidate.front().shape);
}

Sensitivity sensitivity_of(const std::vector<ComparedTensor>& compared) {
  std::vector<TensorId> noisy;
  std::vector<double> scales;
  std::vector<double> errors;
  for (const ComparedTensor& tensor : compared) {
    const Statistics& s = tensor.statistics;
    if (!tensor.matches || tensor.phase == Phase::setup || tensor.phase == Phase::optimizer ||
        s.reference_norm == 0)
      continue;
    // A floor that stood in for the norm widens the tolerance by as much.
    const double floor = s.error > 0 ? s.difference_norm / s.error / s.reference_norm : 1;
    const double error = tensor.tolerance.error * floor;
    const double scale = std::min(tensor.tolerance.gain * floor * floor, error);
    if (scale >= kNoisy) {
      noisy.push_back(tensor.id);
    } else {
      scales.push_back(scale);
      errors.push_back(error);
    }
  }
  if (scales.empty()) return {.noisy = std::move(noisy)};
  std::ranges::sort(scales);
  std::ranges::sort(errors);
  const std::size_t median = scales.size() / 2;
  return {errors.back(), scales.back(), errors[median], scales[median], std::move(noisy)};
}

/// Why a report without findings is still no match.
std::optional<Evidence> lack_of_coverage(const Report& report) {
  if (const auto first = std::ranges::find(report.skipped, false, &Skip::excused);
      first != report.skipped.end()) {
    return Evidence{"not-compared",
                    {{"count", std::ranges::count(report.skipped, false, &Skip::excused)},
                     {"first", first->id},
                     {"step", first->id.step},
                     {"reason", first->reason}}};
  }
  const auto computed = [](const ComparedTensor& tensor) { return tensor.phase != Phase::setup; };
  if (std::ranges::any_of(report.compared, computed) &&
      std::ranges::all_of(report.compared, &ComparedTensor::matches))
    return std::nullopt;
  return Evidence{"nothing-matched"};
}

}  // namespace

Coverage coverage_of(const CheckInput& in) {
  Coverage coverage;
  coverage.compared.reserve(in.results.all.size());
  for (const TensorResult& result : in.results.all) {
    const bool matched = result.status == Status::matched;
    if (!matched && result.status != Status::failed) {
      const bool excused = result.status == Status::excused || result.status == Status::waived;
      coverage.skipped.push_back({result.id(), result.reason, excused});
    } else if (matched && lacks_part_of_weight(in, result)) {
      coverage.skipped.push_back({result.id(), Evidence{"cut-short"}});
    } else {
      coverage.compared.push_back({result.id(), result.phase, matched, result.statistics(),
                                   result.comparison.value().tolerance,
                                   in.aligner.label(result.pair, result.layout())});
    }
  }
  return coverage;
}

Report with_verdict(Report report, const Rules& rules) {
  report.sensitivity = sensitivity_of(report.compared);
  if (!report.problem) std::ranges::move(rules.unused(), std::back_inserter(report.notes));
  if (!report.findings.empty()) {
    report.problem.reset();
    report.verdict = Verdict::diverged;
    return report;
  }
  if (!report.problem) report.problem = lack_of_coverage(report);
  report.verdict = report.problem ? Verdict::incomparable : Verdict::match;
  return report;
}

}  // namespace ttrace
