#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>

#include "phrases.h"
#include "ttrace/render.h"

namespace ttrace {
namespace {

using Json = nlohmann::ordered_json;

constexpr int kReportFormat = 1;

/// JSON has no infinity, and a null would break a reader's comparisons.
double number(double value) {
  if (std::isnan(value)) value = INFINITY;
  return std::isfinite(value) ? value : std::copysign(std::numeric_limits<double>::max(), value);
}

Json describe(const Finding& finding) {
  const auto& excess = finding.excess;
  return {{"module", finding.module},
          {"phase", to_string(finding.phase)},
          {"step", finding.step},
          {"ranks", finding.ranks},
          {"cause", to_string(finding.cause)},
          {"error", excess ? number(excess->value) : 1},
          {"threshold", excess ? number(excess->threshold) : 0},
          {"statistic", excess ? Json(to_string(excess->statistic)) : Json()},
          {"factor", finding.factor ? Json(number(*finding.factor)) : Json()},
          {"tensor", finding.tensor ? to_string(*finding.tensor) : ""},
          {"tensors", finding.tensors},
          {"evidence", evidence_of(finding)},
          {"explanation", explanation_of(finding)},
          {"help", next_step_of(finding)},
          {"op", finding.operation ? Json{{"name", finding.operation->name},
                                          {"line", finding.operation->line},
                                          {"collectives", finding.operation->collectives}}
                                   : Json()}};
}

Json describe(const TensorId& id) { return {{"step", id.step}, {"tensor", to_string(id)}}; }

Json describe(const Skip& skip) {
  Json json = describe(skip.id);
  json.update({{"reason", to_text(skip.reason)}, {"excused", skip.excused}});
  return json;
}

Json describe(const ComparedTensor& tensor) {
  const auto three = [](double error, double gain, double row) {
    return Json{{"error", number(error)}, {"gain", number(gain)}, {"row", number(row)}};
  };
  Json json = describe(tensor.id);
  json.update(
      {{"module", tensor.id.module},
       {"phase", to_string(tensor.phase)},
       {"matches", tensor.matches},
       {"measured", three(tensor.statistics.error, tensor.statistics.gain, tensor.statistics.row)},
       {"thresholds", three(tensor.tolerance.error, tensor.tolerance.gain, tensor.tolerance.row)},
       {"layout", tensor.layout}});
  return json;
}

Json describe(const PhaseSensitivity& phase) {
  return {{"phase", to_string(phase.phase)},
          {"step", phase.step},
          {"error", number(phase.error)},
          {"scale", number(phase.scale)}};
}

Json describe(const std::map<Allowance, AllowanceUse>& allowances) {
  Json array = Json::array();
  for (const auto& [allowance, use] : allowances)
    array.push_back(
        {{"kind", to_string(allowance)}, {"tensors", use.tensors}, {"factor", number(use.factor)}});
  return array;
}

Json describe(const Conversion& conversion) {
  return {{"candidate", conversion.name}, {"reference", to_string(conversion)}};
}

Json describe(const std::optional<LogProbabilities>& p) {
  if (!p) return {};
  return {{"tokens", p->tokens},
          {"mean", number(p->mean)},
          {"largest", number(p->largest)},
          {"kl", number(p->kl)}};
}

Json describe(const std::optional<Audit>& audit) {
  if (!audit) return {};
  Json held = Json::array();
  Json broken = Json::array();
  Json ops = Json::array();
  for (const Invariant invariant : audit->broken) broken.push_back(to_string(invariant));
  for (const auto& [invariant, count] : audit->tested) {
    if (!audit->broken.contains(invariant)) held.push_back(to_string(invariant));
  }
  for (const auto& [lost, depth] : audit->lost_digits) {
    ops.push_back({{"op", lost.op},
                   {"module", lost.module},
                   {"line", lost.line},
                   {"dtype", to_string(lost.dtype)},
                   {"error", number(lost.error)},
                   {"depth", depth}});
  }
  return {
      {"held", std::move(held)}, {"broken", std::move(broken)}, {"lost_digits", std::move(ops)}};
}

template <typename Item>
Json describe(const std::vector<Item>& items) {
  Json array = Json::array();
  for (const Item& item : items) array.push_back(describe(item));
  return array;
}

Json describe(const std::optional<Problem>& problem) {
  if (!problem) return {};
  return {{"summary", problem->summary}, {"evidence", problem->evidence}, {"help", problem->help}};
}

Json leaks_of(const Report& report) {
  Json array = Json::array();
  for (const bool ours : {true, false}) {
    for (const Leak& leak : ours ? report.reference_leaks : report.candidate_leaks) {
      array.push_back({{"run", ours ? "reference" : "candidate"},
                       {"kind", to_string(leak.kind)},
                       {"op", leak.op},
                       {"line", leak.line},
                       {"precision", to_string(leak.precision)}});
    }
  }
  return array;
}

Json coverage(std::size_t compared, Json skipped) {
  return {{"reference", compared + skipped.size()},
          {"compared", compared},
          {"skipped", std::move(skipped)}};
}

Json describe(const Report& report) {
  return {{"format", kReportFormat},
          {"verdict", to_string(report.verdict)},
          {"problem", describe(problem_of(report))},
          {"findings", describe(report.findings)},
          {"waived", describe(report.waived)},
          {"notes", notes_of(report)},
          {"calibration_runs", report.calibration_runs},
          {"isolated", report.isolated},
          {"exact", report.exact},
          {"sketched", report.sketched},
          {"leaks", leaks_of(report)},
          {"mapping", describe(report.mapping)},
          {"log_probabilities", describe(report.log_probabilities)},
          {"audit", describe(report.audit)},
          {"step_offset", report.step_offset},
          {"compiled", report.compiled},
          {"strength",
           {{"error", number(report.sensitivity.error)},
            {"scale", number(report.sensitivity.scale)},
            {"typical_error", number(report.sensitivity.typical_error)},
            {"typical_scale", number(report.sensitivity.typical_scale)},
            {"noisy", describe(report.sensitivity.noisy)},
            {"phases", describe(report.sensitivity.phases)}}},
          {"allowances", describe(report.allowances)},
          {"coverage", coverage(report.compared.size(), describe(report.skipped))},
          {"tensors", describe(report.compared)}};
}

std::string dumped(const Json& json) {
  return json.dump(1, ' ', false, Json::error_handler_t::replace) + "\n";
}

}  // namespace

std::string to_json(const Report& report) { return dumped(describe(report)); }

/// `findings` and `coverage` gather all candidates, so that one reader serves both kinds of report.
std::string to_json(const GateReport& gate) {
  Json candidates = Json::array();
  Json findings = Json::array();
  Json skipped = Json::array();
  std::size_t compared = 0;
  for (const auto& candidate : gate.candidates) {
    const auto gather = [&](const auto& items, Json& all) {
      for (const auto& item : items) {
        all.push_back(describe(item));
        all.back()["candidate"] = candidate.name;
      }
    };
    gather(candidate.report.findings, findings);
    gather(candidate.report.skipped, skipped);
    compared += candidate.report.compared.size();
    candidates.push_back({{"name", candidate.name},
                          {"command", candidate.command},
                          {"seconds", candidate.seconds},
                          {"report", describe(candidate.report)}});
  }
  return dumped({{"format", kReportFormat},
                 {"verdict", to_string(gate.verdict())},
                 {"problem", describe(gate.problem)},
                 {"findings", std::move(findings)},
                 {"coverage", coverage(compared, std::move(skipped))},
                 {"folder", gate.folder},
                 {"jobs", gate.jobs},
                 {"reference",
                  {{"command", gate.reference_command},
                   {"reused_from", gate.reused_from.empty() ? Json() : Json(gate.reused_from)}}},
                 {"candidates", std::move(candidates)}});
}

}  // namespace ttrace
