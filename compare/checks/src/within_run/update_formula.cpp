#include <algorithm>
#include <bit>
#include <cmath>

#include "checks/check.h"
#include "formulas.h"
#include "graph/settings.h"

namespace ttrace {
namespace {

/// So many elements of each shard tell which formula a run follows.
constexpr std::int64_t kFormulaProbe = 1 << 14;
constexpr std::int64_t kFormulaTask = 1 << 16;
/// One or two elements can fall outside the bounds of a kernel that differs only in its last
/// digits.
constexpr double kMinMisfits = 3;
/// Where rounding could hide this much, to follow a formula proves nothing.
constexpr double kLoosestFormula = 0.25;

const Shard* with_same_elements(const Tensor* tensor, const Shard& update) {
  if (tensor == nullptr) return nullptr;
  const RecordView& wanted = *update.record;
  for (const Shard& shard :
       std::ranges::equal_range(tensor->shards, update.rank, {}, &Shard::rank)) {
    const RecordView& record = *shard.record;
    if (record.missing.empty() && record.id.module == wanted.id.module &&
        is_floating(record.dtype) && record.keeps_same_elements(wanted) &&
        record.layout == wanted.layout)
      return &shard;
  }
  return nullptr;
}

/// One run's step, held to a formula on its own gradients.
class RunStep {
 public:
  RunStep(const RunGraph& run, const RunGraph* before, Executor& executor)
      : run_(run), before_(before), executor_(executor) {
    const Tensor* norm = run.find({.step = run.step(), .role = Role::grad_norm});
    if (norm != nullptr && norm->missing().empty())
      widen(norm->shards.front().values(), {&norm_, 1});
  }

  /// Over up to `limit` elements of each shard. Nothing if the run lacks what the formula needs.
  /// Settings that it has not stored are taken from `assumed`.
  [[nodiscard]] std::optional<FormulaFit> fit(const TensorId& id, FormulaKind kind,
                                              const OptimizerSettings& assumed,
                                              std::int64_t limit = INT64_MAX) const {
    const Tensor* update = run_.find(id);
    if (update == nullptr || !update->missing().empty() || run_.find(id, Role::gradient) == nullptr)
      return std::nullopt;
    OptimizerSettings settings = settings_of(run_, id);
    if (settings.find("master_by_hand")) return std::nullopt;
    const bool clips = settings.find("clips_in_step").has_value();
    settings.numbers.insert(assumed.numbers.begin(), assumed.numbers.end());
    const double clip = clips ? settings.numbers.at("max_grad_norm") / (norm_ + 1e-6) : 1;

    std::vector<std::pair<StepShards, Slice>> tasks;
    std::set<std::tuple<std::uint64_t, std::uint64_t, std::uint64_t>> seen;
    for (const Shard& shard : update->shards) {
      StepShards shards = shards_of(id, shard, kind, settings);
      shards.gradient_factor = std::min(clip, 1.0) / run_.info().loss_scale.value_or(1);
      const auto sum = [](const Shard* some) {
        return some != nullptr ? some->record->checksum : 0;
      };
      if (shards.master == nullptr || !can_follow(kind, settings, shards) ||
          !seen.emplace(sum(&shard), sum(shards.master), sum(shards.moments[1])).second)
        continue;
      const auto count = std::min(shard.record->kept_elements(), limit);
      for (std::int64_t at = 0; at < count; at += kFormulaTask)
        tasks.emplace_back(shards, Slice{at, std::min(at + kFormulaTask, count)});
    }
    return tasks.empty() ? std::nullopt : std::optional(run_tasks(kind, settings, tasks));
  }

 private:
  [[nodiscard]] StepShards shards_of(const TensorId& id, const Shard& update, FormulaKind kind,
                                     const OptimizerSettings& settings) const {
    StepShards shards{&update, with_same_elements(run_.find(id, Role::master), update),
                      with_same_elements(run_.find(id, Role::gradient), update)};
    TensorId earlier = id;
    --earlier.step;
    const bool has_start = run_.info().has_start_state;
    const std::array meanings = {
        kind == FormulaKind::sgd ? NameRole::momentum : NameRole::first_moment,
        NameRole::second_moment};
    for (std::size_t i = 0; i < meanings.size(); ++i) {
      const NameRole meaning = meanings.at(i);
      shards.moments.at(i) = with_same_elements(run_.find_state(id, meaning), update);
      const Tensor* start = run_.find_state(id, meaning, Role::start_state);
      if (!has_start && before_ != nullptr) start = before_->find_state(earlier, meaning);
      shards.earlier_moments.at(i) = with_same_elements(start, update);
    }
    const bool began_empty = has_start && shards.moments[0] != nullptr &&
                             run_.find_state(id, meanings[0], Role::start_state) == nullptr;
    shards.is_first_update = began_empty || settings.find("step") == 1;
    return shards;
  }

  [[nodiscard]] FormulaFit run_tasks(FormulaKind kind, const OptimizerSettings& settings,
                                     const std::vector<std::pair<StepShards, Slice>>& tasks) const {
    std::vector<FormulaFit> fits(tasks.size());
    executor_.next_pass();
    executor_.run(
        tasks.size(), std::ssize(tasks) * tasks.front().second.size(), [&](std::size_t i) {
          const auto& [shards, range] = tasks[i];
          const Shard& update = *shards.update;
          // In the live check, only the rank that made the update has all its records.
          if (executor_.takes(i, tasks.size(), {&update.rank, update.file->has_values() ? 0U : 1U}))
            fits[i] = fit_formula(kind, settings, shards, range);
        });
    std::array<double, 4> counts = {};
    double sharpest = 0;
    for (const FormulaFit& fit : fits) {
      counts = {counts[0] + fit.misfits[0], counts[1] + fit.misfits[1], counts[2] + fit.misfits[2],
                counts[3] + fit.count};
      sharpest = std::max(sharpest, 1 / fit.bound);
    }
    auto bits = std::bit_cast<std::int64_t>(sharpest);  // Positive doubles order as their bits do.
    executor_.communicator().all_reduce_sum(counts);
    executor_.communicator().all_reduce_max({&bits, 1});
    return {{counts[0], counts[1], counts[2]}, counts[3], 1 / std::bit_cast<double>(bits)};
  }

  const RunGraph& run_;
  const RunGraph* before_;
  Executor& executor_;
  double norm_ = 0;
};

double misfits_of(const std::optional<FormulaFit>& fit) {
  return fit ? std::ranges::max(fit->misfits) : 0;
}

/// The parameters that share their settings, and so their optimizer.
struct FormulaGroup {
  const OptimizerSettings settings;
  std::vector<const TensorResult*> updates;

  /// Whether the run follows the formula in all of them, and closely enough to tell.
  [[nodiscard]] bool follows(const RunStep& run, FormulaKind kind, std::int64_t limit) const {
    double bound = INFINITY;
    for (const TensorResult* update : updates) {
      const auto fit = run.fit(update->id(), kind, settings, limit);
      if (misfits_of(fit) > 0) return false;
      if (fit) bound = std::min(bound, fit->bound);
    }
    return bound < kLoosestFormula;
  }
};

/// Holds `run` to a formula that `other` follows.
void hold_to_formula(const FormulaGroup& group, FormulaKind kind, const RunStep& run,
                     const RunStep& other, bool is_candidate, CheckResult& checked) {
  std::vector<Finding> findings;
  for (const TensorResult* update : group.updates) {
    const TensorId& id = update->id();
    const auto fit = run.fit(id, kind, group.settings);
    if (!fit) continue;
    if (misfits_of(fit) < std::min(kMinMisfits, fit->count)) {
      if (is_candidate) checked.formula_bounds[id] = fit->bound;
      continue;
    }
    const auto& [first, second, last] = fit->misfits;
    Finding& finding =
        findings.emplace_back(finding_on(id, Phase::optimizer, update->pair.candidate->ranks()));
    finding.cause = Cause::update_rule;
    finding.evidence = {Evidence{"off-formula",
                                 {{"candidate", is_candidate},
                                  {"state", first + second > 0},
                                  {"formula", kind},
                                  {"misfits", static_cast<std::int64_t>(misfits_of(fit))},
                                  {"count", static_cast<std::int64_t>(fit->count)}}}};
  }
  if (!findings.empty() && group.follows(other, kind, INT64_MAX))
    std::ranges::move(findings, std::back_inserter(checked.findings));
}

/// With no other run to vouch for a formula, the optimizer's name must.
CheckResult hold_to_own_formula(const CheckInput& in) {
  CheckResult checked;
  const RunStep run(in.candidate, in.candidate_before, in.executor);
  for (const Tensor* update : in.candidate.tensors()) {
    if (update->id.role != Role::update || in.runs.rules.ignores(update->id)) continue;
    const OptimizerSettings settings = settings_of(in.candidate, update->id);
    std::optional<std::pair<FormulaKind, FormulaFit>> closest;
    for (const FormulaKind kind : possible_formulas(settings)) {
      const auto fit = run.fit(update->id, kind, settings, kFormulaProbe);
      if (fit && (!closest || misfits_of(fit) < misfits_of(closest->second)))
        closest = {kind, *fit};
    }
    if (!closest) continue;
    const auto& [kind, fit] = *closest;
    if (misfits_of(fit) < std::min(kMinMisfits, fit.count)) {
      ++checked.tested;
    } else if (in.candidate.info().has_standard_optimizer) {
      Finding& finding =
          checked.findings.emplace_back(finding_on(update->id, Phase::optimizer, update->ranks()));
      finding.cause = Cause::update_rule;
      finding.evidence = {Evidence{"off-own-formula",
                                   {{"formula", kind},
                                    {"misfits", static_cast<std::int64_t>(misfits_of(fit))},
                                    {"count", static_cast<std::int64_t>(fit.count)}}}};
    }
  }
  return checked;
}

bool store_alike(const CheckInput& in) {
  return std::ranges::all_of(in.results.all, [](const TensorResult& result) {
    return result.phase < Phase::gradients || result.pair.candidate == nullptr ||
           result.pair.candidate->rounded_to() == result.tensor().rounded_to();
  });
}

}  // namespace

/// Two runs' updates differ as their gradients do, but each follows exactly from its own gradient.
/// An optimizer's class may override anything, so a formula counts only if one run does follow it.
CheckResult check_update_formula(const CheckInput& in, Turn turn) {
  if (turn == Turn::own_formula) return hold_to_own_formula(in);
  CheckResult checked;
  if (turn != Turn::update_formula || !in.candidate.info().has_settings) return checked;
  std::map<std::string, FormulaGroup> groups;
  for (const TensorResult& result : in.results.all) {
    if (result.id().role != Role::update || result.pair.candidate == nullptr ||
        result.status == Status::waived || in.runs.rules.ignores(result.id()))
      continue;
    const auto used = settings_by_ranks(in.reference, result.id());
    if (used.empty()) continue;
    const std::string& text = used.begin()->first;
    groups.try_emplace(text, FormulaGroup{OptimizerSettings(text)})
        .first->second.updates.push_back(&result);
  }
  const bool has_previous = in.previous != nullptr;
  const RunStep ours(in.reference, has_previous ? &in.previous->reference : nullptr, in.executor);
  const RunStep theirs(in.candidate, has_previous ? &in.previous->candidate : nullptr, in.executor);
  for (const auto& [text, group] : groups) {
    const auto kinds = possible_formulas(group.settings);
    const auto followed_by = [&, &shared = group](const RunStep& run) {
      return std::ranges::find_if(
          kinds, [&](FormulaKind kind) { return shared.follows(run, kind, kFormulaProbe); });
    };
    if (const auto kind = followed_by(ours); kind != kinds.end()) {
      hold_to_formula(group, *kind, theirs, ours, true, checked);
    } else if (const auto other = followed_by(theirs); other != kinds.end() && store_alike(in)) {
      hold_to_formula(group, *other, ours, theirs, false, checked);
    }
  }
  std::ranges::stable_sort(checked.findings, {}, [&](const Finding& finding) {
    return in.reference.find(finding.tensor.value())->index;
  });
  return checked;
}

}  // namespace ttrace
