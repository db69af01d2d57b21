#include "checks/check.h"

#include <algorithm>
#include <cmath>

namespace ttrace {

#define TTRACE_CHECK(name) CheckResult name(const CheckInput& in, Turn turn);
#include "all_checks.inc"
#undef TTRACE_CHECK

CheckResult run_checks(const CheckInput& in, Turn turn) {
  CheckResult all;
  for (const auto check : {
#define TTRACE_CHECK(name) &(name),
#include "all_checks.inc"  // NOLINT(readability-duplicate-include)
#undef TTRACE_CHECK
       }) {
    CheckResult one = check(in, turn);
    std::ranges::move(one.findings, std::back_inserter(all.findings));
    std::ranges::move(one.differing, std::back_inserter(all.differing));
    std::ranges::move(one.notes, std::back_inserter(all.notes));
    std::ranges::move(one.own_results, std::back_inserter(all.own_results));
    all.formula_bounds.merge(one.formula_bounds);
    all.audited_masks += one.audited_masks;
    all.tested += one.tested;
    if (all.incomparable) continue;
    all.incomparable = std::move(one.incomparable);
    all.remedy = one.remedy;
  }
  return all;
}

Turn turn_of(const TensorResult& result) {
  switch (result.phase) {
    case Phase::setup: return Turn::starting_values;
    case Phase::forward: return Turn::forward;
    case Phase::backward: return Turn::backward;
    case Phase::gradients: return Turn::gradients;
    default: return result.id().role == Role::grad_norm ? Turn::gradient_norm : Turn::optimizer;
  }
}

Finding finding_on(const TensorId& id, Phase phase, std::vector<int> ranks) {
  return {.module = id.module,
          .phase = phase,
          .step = id.step,
          .ranks = std::move(ranks),
          .subject = is_activation(id.role) ? id.module : parameter_name(id),
          .tensor = id};
}

Finding finding_on(const TensorId& id, Phase phase, const Comparison& comparison) {
  std::map<int, double> squared_errors;
  double worst = 0;
  for (const ReplicaDifference& replica : comparison.replicas) {
    for (const auto& [rank, sums] : replica.by_rank) {
      const double error =
          sums.non_finite > 0 ? 1e30 : std::min(sums.dd / std::max(sums.rr, 1e-300), 1e30);
      worst = std::max(worst, squared_errors[rank] = std::max(squared_errors[rank], error));
    }
  }
  const double least = std::min(worst / 9, comparison.tolerance.error * comparison.tolerance.error);
  std::vector<int> ranks;
  for (const auto& [rank, error] : squared_errors) {
    if (error >= least && (error > 0 || worst == 0)) ranks.push_back(rank);
  }
  return finding_on(id, phase, std::move(ranks));
}

Excess excess_of(const Comparison& comparison) {
  const Statistics& s = comparison.statistics();
  const Tolerance& tolerance = comparison.tolerance;
  const double error = s.non_finite > 0 ? INFINITY : s.error;
  if (error > tolerance.error) return {Statistic::error, error, tolerance.error};
  if (std::abs(s.gain) > tolerance.gain) return {Statistic::gain, std::abs(s.gain), tolerance.gain};
  return {Statistic::row, s.row, tolerance.row};
}

std::vector<int> summed_ranks(const Alignment& alignment) {
  std::set<int> ranks;
  for (const Assembly& assembly : alignment.candidate) {
    if (assembly.tiles.empty()) continue;
    for (const Term& term : assembly.tiles.front().replicas.front().terms)
      ranks.insert(term.shard.rank);
    break;
  }
  return {ranks.begin(), ranks.end()};
}

std::string axis_of_group(const RunGraph& run, const std::vector<int>& ranks) {
  if (ranks.empty()) return {};
  for (const Coordinate& at : run.axes(ranks.front())) {
    std::set<int> indices;
    for (const int rank : ranks) {
      for (const Coordinate& other : run.axes(rank)) {
        if (other.axis == at.axis) indices.insert(other.index);
      }
    }
    if (indices.size() == ranks.size() && std::ssize(ranks) == at.size &&
        run.axis_role(at) != NameRole::none)
      return std::string(to_string(run.axis_role(at)));
  }
  return {};
}

std::optional<Operation> dropout_of(const Shard& shard) {
  const TensorId& id = shard.record->id;
  if (!id.module.ends_with(kDropoutModule) || id.role != Role::output) return std::nullopt;
  const Call& call = shard.file->calls().at(static_cast<std::size_t>(shard.record->call_row));
  return Operation{.name = "aten::dropout", .line = call.type};
}

}  // namespace ttrace
