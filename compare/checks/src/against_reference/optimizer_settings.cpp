#include <algorithm>
#include <cmath>

#include "checks/check.h"
#include "graph/settings.h"

namespace ttrace {
namespace {

/// One run may keep a setting in an FP32 tensor.
bool is_same_setting(double a, double b) {
  return a == b || std::abs(a - b) <= epsilon(DType::f32) * std::min(std::abs(a), std::abs(b));
}

/// A run that has taken no norm has not clipped by one.
OptimizerSettings with_clipping(OptimizerSettings settings, const RunGraph& run) {
  if (!run.info().takes_norms) settings.numbers.try_emplace("max_grad_norm", INFINITY);
  return settings;
}

/// A scheduler that steps between the blocks has not yet set the next learning rate as one ends.
bool schedules_in_block(const RunGraph& before, const RunGraph& now, TensorId id) {
  const auto used = settings_of(now, id).find("lr");
  id.step = before.step();
  return settings_of(before, id).find("next_lr") == used;
}

std::vector<Evidence> differences(const CheckInput& in, const TensorId& id,
                                  const OptimizerSettings& ours, const OptimizerSettings& theirs) {
  std::vector<Evidence> found;
  for (const auto& [key, value] : ours.numbers) {
    const auto other = theirs.find(key);
    if (!other || is_same_setting(value, *other) || key == "next_lr" ||
        (key == "decoupled_weight_decay" && ours.find("weight_decay") == 0))
      continue;
    found.push_back(
        Evidence{"other-setting", {{"key", key}, {"candidate", *other}, {"reference", value}}});
  }
  const auto next = ours.find("next_lr");
  const auto other = theirs.find("next_lr");
  if (!found.empty() || !in.is_last_step || !next || !other || is_same_setting(*next, *other))
    return found;
  if (in.previous == nullptr || (schedules_in_block(in.previous->reference, in.reference, id) &&
                                 schedules_in_block(in.previous->candidate, in.candidate, id)))
    found.push_back(Evidence{"other-next-lr", {{"candidate", *other}, {"reference", *next}}});
  return found;
}

}  // namespace

/// Round-off can hide a wrong setting in the update, so the settings themselves must be equal.
CheckResult check_optimizer_settings(const CheckInput& in, Turn turn) {
  if (turn != Turn::settings) return {};
  std::vector<Finding> findings;
  for (const TensorResult& result : in.results.all) {
    const TensorId& id = result.id();
    if (id.role != Role::update || in.reference.find(id, Role::gradient) == nullptr ||
        in.candidate.find(id, Role::gradient) == nullptr || in.runs.rules.ignores(id))
      continue;
    const OptimizerSettings ours = settings_of(in.reference, id);
    if (ours.numbers.empty()) continue;
    Finding finding = finding_on(id, Phase::optimizer, std::vector<int>());
    for (const auto& [text, ranks] : settings_by_ranks(in.candidate, id)) {
      auto found = differences(in, id, with_clipping(ours, in.reference),
                               with_clipping(OptimizerSettings(text), in.candidate));
      if (found.empty()) continue;
      // A learning rate alone is a factor on the update.
      const double factor =
          OptimizerSettings(text).find("lr").value_or(0) / ours.find("lr").value_or(0);
      const bool scales = found.size() == 1 && std::isnormal(factor) && !is_same_setting(factor, 1);
      finding.cause = scales ? Cause::scale : Cause::hyperparameter;
      finding.factor = scales ? std::optional(factor) : std::nullopt;
      finding.evidence = std::move(found);
      finding.ranks.insert(finding.ranks.end(), ranks.begin(), ranks.end());
    }
    std::ranges::sort(finding.ranks);
    if (!finding.evidence.empty()) findings.push_back(std::move(finding));
  }
  return {std::move(findings)};
}

}  // namespace ttrace
