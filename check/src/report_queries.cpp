#include "report_queries.h"

#include <algorithm>

#include "ttrace/calibration.h"

namespace ttrace {
namespace {

bool is_vague(Cause cause) {
  return cause == Cause::unexplained || cause == Cause::localized || cause == Cause::offset;
}

/// A name up to its first number, as "layers.3" of "layers.3.mlp". Empty if it has none.
std::string layer_name(const std::string& module) {
  const auto star = kind_of(module).find('*');
  return star == std::string::npos ? "" : module.substr(0, module.find('.', star));
}

}  // namespace

std::set<std::string> blamed_modules(const Report& report) {
  std::set<std::string> modules;
  for (const Finding& finding : report.findings) {
    if (finding.phase == Phase::forward || finding.phase == Phase::backward)
      modules.insert(finding.module);
  }
  return modules;
}

std::set<std::string> blamed_regions(const Report& report) {
  std::set<std::string> regions;
  for (const Finding& finding : report.findings) {
    for (const Evidence& evidence : finding.evidence) {
      if (evidence.kind == "in-compiled-code")
        regions.insert(std::get<std::string>(evidence.fields.front().value));
    }
  }
  std::erase_if(regions, [](const std::string& region) { return !layer_name(region).empty(); });
  return regions;
}

bool has_problem(const Report& report, std::string_view kind) {
  const auto* evidence = report.problem ? std::get_if<Evidence>(&*report.problem) : nullptr;
  return evidence != nullptr && evidence->kind == kind;
}

bool is_at_another_step(const Report& report) {
  const auto is_count = [](const Evidence& evidence) {
    return evidence.kind == "other-setting" &&
           std::get<std::string>(evidence.fields.front().value) == "step";
  };
  return has_problem(report, "unrelated-data") || has_problem(report, "candidate-lacks-step") ||
         (!report.findings.empty() &&
          std::ranges::any_of(report.findings.front().evidence, is_count));
}

bool may_be_misplaced(const Report& report, const Steps& steps) {
  if (report.findings.empty() || report.isolated || !report.findings.front().excess) return false;
  const Finding& first = report.findings.front();
  return steps.begin > 0 || (first.phase == Phase::gradients && is_vague(first.cause));
}

bool is_certain(const Report& report) {
  constexpr std::array kExact = {
      Cause::hyperparameter, Cause::initialization, Cause::repeated_shard, Cause::undeclared_shard,
      Cause::untied,         Cause::tied,           Cause::not_restored};
  if (report.findings.empty()) return false;
  const Finding& first = report.findings.front();
  return std::ranges::count(kExact, first.cause) > 0 ||
         first.evidence.front().kind == "other-setting";
}

bool is_beyond_doubt(const Report& report) {
  constexpr double kFar = 4;
  constexpr std::int64_t kFewElements = 32;
  constexpr std::array kPatterns = {Cause::missing_reduction,
                                    Cause::extra_reduction,
                                    Cause::scale,
                                    Cause::zeros,
                                    Cause::permuted,
                                    Cause::stale};
  if (report.findings.empty()) return false;
  const Finding& first = report.findings.front();
  if (!first.excess) return true;
  const auto shown =
      std::ranges::find(report.compared, first.tensor.value_or(TensorId{}), &ComparedTensor::id);
  return std::ranges::count(kPatterns, first.cause) > 0 && shown != report.compared.end() &&
         shown->statistics.count >= kFewElements &&
         first.excess->value > kFar * first.excess->threshold;
}

bool drew_same_masks(const Report& report) {
  const auto is_mask = [](const auto& tensor) {
    return tensor.id.role == Role::output && tensor.id.module.ends_with(kDropoutModule);
  };
  return std::ranges::any_of(report.compared, is_mask) &&
         std::ranges::none_of(report.skipped, is_mask);
}

std::set<std::string> layers_in_doubt(const Report& report, const std::set<std::string>& known) {
  std::set<std::string> modules;
  for (const Finding& finding : report.findings) {
    const auto shown =
        finding.tensor ? std::ranges::find(report.compared, *finding.tensor, &ComparedTensor::id)
                       : report.compared.end();
    if (!finding.excess || shown == report.compared.end()) continue;
    // For a parameter, the whole tensors only say more if its own sketch was all that showed it.
    const bool of_call = is_activation(shown->id.role);
    if (!of_call && shown->statistics.sketch_width == 0) continue;
    modules.insert({finding.module, shown->id.module});
    if (of_call && shown != report.compared.begin() && is_activation((shown - 1)->id.role))
      modules.insert((shown - 1)->id.module);
  }
  for (const Skip& skip : report.skipped) {
    if (report.findings.empty() && skip.reason.kind == "misaligned-sketches")
      modules.insert(skip.id.module);
  }
  std::set<std::string> layers;
  for (const std::string& module : modules) layers.insert(layer_name(module));
  layers.erase("");
  for (const std::string& module : known) {
    if (layers.contains(layer_name(module))) modules.insert(module);
  }
  return modules;
}

}  // namespace ttrace
