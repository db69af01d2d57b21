#include "verdict/verdict.h"

#include <algorithm>

#include "sensitivity.h"

namespace ttrace {
namespace {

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

/// Whether the first finding has no known cause, and is not far above round-off.
bool is_small_and_unexplained(const Report& report) {
  constexpr double kFar = 10;
  const Finding& first = report.findings.front();
  return first.cause == Cause::unexplained && first.excess &&
         first.excess->value < kFar * first.excess->threshold;
}

}  // namespace

Coverage coverage_of(const CheckInput& in, const std::map<TensorId, double>& formula_bounds) {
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
      if (const auto bound = formula_bounds.find(result.id()); bound != formula_bounds.end())
        coverage.compared.back().formula_bound = bound->second;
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
    if (!report.exact && report.compiled.empty() && is_small_and_unexplained(report))
      report.notes.push_back(Evidence{"try-exact", {{"diverged", true}}});
    return report;
  }
  if (!report.problem) report.problem = lack_of_coverage(report);
  if (!report.problem) {
    report.problem = too_weak(report);
    if (report.problem && !report.exact && report.compiled.empty())
      report.notes.push_back(Evidence{"try-exact", {{"diverged", false}}});
    if (!report.isolated && report.can_substitute && report.remedy != Remedy::load_weights &&
        (report.problem || has_wide_bounds(report)))
      report.remedy = Remedy::isolate;
  }
  report.verdict = report.problem ? Verdict::incomparable : Verdict::match;
  return report;
}

}  // namespace ttrace
