#include "explain.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "causes.h"

namespace ttrace {
namespace {

/// The ranks whose own part is out of bounds, or all if none stands out.
std::vector<int> failing_ranks(const Fit& fit) {
  std::map<int, double> errors;
  double worst = 0;
  for (const Copy& copy : fit.copies) {
    for (const auto& [rank, sums] : copy.by_rank) {
      const double error =
          sums.non_finite > 0 ? 1e30 : std::min(sums.dd / std::max(sums.rr, 1e-300), 1e30);
      worst = std::max(worst, errors[rank] = std::max(errors[rank], error));
    }
  }
  std::vector<int> ranks;
  for (const auto& [rank, error] : errors) {
    if (error >= std::min(worst / 9, fit.limits.error * fit.limits.error) &&
        (error > 0 || worst == 0))
      ranks.push_back(rank);
  }
  return ranks;
}

}  // namespace

std::vector<int> summed_ranks(const Alignment& alignment) {
  std::set<int> ranks;
  for (const Assembly& assembly : alignment.candidate) {
    if (assembly.slots.empty()) continue;
    for (const Term& term : assembly.slots.front().versions.front().terms)
      ranks.insert(term.shard.rank);
    break;
  }
  return {ranks.begin(), ranks.end()};
}

std::optional<Fit> among_replicas(const Question& question, const Fit& fit) {
  if (most_copies(fit.alignment.candidate) < 2) return std::nullopt;
  Alignment own{fit.alignment.candidate, fit.alignment.candidate};
  for (std::size_t i = 0; i < own.candidate.size(); ++i) {
    if (own.candidate[i].copies() > 1)
      own.links.push_back({i, i, {common_box(own.candidate[i].shape, own.candidate[i].shape)}});
  }
  Question plain{question.candidate,
                 question.candidate,
                 {.rows_are_dim0 = question.options.rows_are_dim0},
                 question.limits};
  if (const auto limit = question.replica_limit) {
    plain.options.element_floor = question.options.element_floor / question.options.scale;
    plain.limits = [limit](const Statistics&) { return Tolerance{*limit, INFINITY, INFINITY}; };
  }
  return judge(plain, {}, std::move(own));
}

bool replicas_differ(const Question& question, const Fit& fit) {
  const auto among = among_replicas(question, fit);
  return among && !among->passes();
}

Finding measured_finding(const TensorId& id, Phase phase, const Fit& fit) {
  const Statistics& s = fit.statistics();
  Finding finding{.module = id.module,
                  .phase = phase,
                  .step = id.step,
                  .ranks = failing_ranks(fit),
                  .subject = is_activation(id.role) ? id.module : parameter_name(id),
                  .tensor = to_string(id),
                  .statistic = "error",
                  .error = s.non_finite > 0 ? INFINITY : s.error,
                  .threshold = fit.limits.error};
  if (finding.error > finding.threshold) return finding;
  const bool gain = std::abs(s.gain) > fit.limits.gain;
  finding.statistic = gain ? "gain" : "row";
  finding.error = gain ? std::abs(s.gain) : s.row;
  finding.threshold = gain ? fit.limits.gain : fit.limits.row;
  return finding;
}

Finding explain(Step& step, const Step* previous, const Outcome& outcome) {
  Finding finding = measured_finding(outcome.id(), outcome.phase, outcome.fit.value());
  if (outcome.id().module.ends_with(kChoiceMark) && outcome.id().role == Role::output) {
    const Statistics& s = outcome.fit->statistics();
    finding.statistic.clear();
    finding.evidence = {
        fmt::format("{} of {} rows choose other entries, although the scores match and do not tie",
                    s.differing_rows, s.rows)};
    finding.explanation = "the top-k picks by another rule, or along another dim";
    return finding;
  }
  name_cause(step, previous, outcome, finding);
  return finding;
}

}  // namespace ttrace
