#include <algorithm>

#include "causes/causes.h"

namespace ttrace {
namespace {

/// Of the worst microbatch, and of each replica.
Evidence scalar_values(const Symptom& symptom) {
  const Alignment& all = symptom.alignment;
  const auto& link = *std::ranges::find(all.links, symptom.comparison.replicas.front().worst_part,
                                        &Alignment::Link::reference);
  double ours = 0;
  all.reference[link.reference].tiles.front().replica(0).read(0, 1, {&ours, 1});
  std::vector<double> theirs;
  for (const ShardSum& replica : all.candidate[link.candidate].tiles.front().replicas)
    replica.read(0, symptom.pair.options.scale, {&theirs.emplace_back(), 1});
  std::vector<Evidence> values;
  for (const double value : std::span(theirs).first(std::min<std::size_t>(theirs.size(), 4)))
    values.push_back(Evidence{"value", {{"value", value}}});
  return Evidence{"scalar-values", {{"candidate", values}, {"reference", ours}}};
}

Explanation first_cause(const Symptom& symptom) {
  // The most specific come first.
  for (CauseTest* test :
       {test_non_finite, test_zeros, test_zero_microbatch, test_missing_reduction, test_offset,
        test_scale, test_scale_by_microbatch, test_permuted, test_stale, test_low_precision,
        test_repeated_shard, test_replicas_disagree, test_own_start, test_update_rule,
        test_localized}) {
    if (auto explanation = test(symptom)) return std::move(*explanation);
  }
  if (is_scalar(symptom))
    return {Cause::unexplained, Evidence{"scalar-differs", {{"tensor", symptom.id}}}};
  return {Cause::unexplained,
          Evidence{"unexplained", {{"tensor", symptom.id}, {"worst", worst_row(symptom)}}}};
}

}  // namespace

bool is_scalar(const Symptom& symptom) {
  const auto has_one = [](const Assembly& part) { return element_count(part.shape) == 1; };
  const Alignment& all = symptom.alignment;
  return !all.links.empty() && std::ranges::all_of(all.reference, has_one) &&
         std::ranges::all_of(all.candidate, has_one) &&
         std::ranges::count(all.links, symptom.comparison.replicas.front().worst_part,
                            &Alignment::Link::reference) > 0;
}

Finding explain(const CheckInput& in, const TensorResult& failed) {
  const TensorId& id = failed.id();
  Finding finding = finding_on(id, failed.phase, failed.comparison.value());
  if (id.module.ends_with(kTopkModule) && id.role == Role::output) {
    const Statistics& s = failed.statistics();
    finding.cause = Cause::routing;
    finding.evidence = {
        Evidence{"other-topk", {{"differing", s.differing_rows}, {"rows", s.rows}}}};
    return finding;
  }
  // With a limit among replicas, it is that which the tensor failed.
  const auto limit = failed.pair.replica_limit;
  finding.excess =
      limit ? Excess{Statistic::error, failed.replica_gap, *limit} : excess_of(*failed.comparison);
  if (limit) finding.ranks = failed.pair.candidate->ranks();
  const Symptom symptom{in, failed, finding.ranks};
  auto found = limit ? test_replicas_disagree(symptom) : std::nullopt;
  if (!found) found = first_cause(symptom);
  finding.cause = found->cause;
  finding.evidence = {std::move(found->evidence)};
  if (is_scalar(symptom)) finding.evidence.push_back(scalar_values(symptom));
  finding.factor = found->factor;
  return finding;
}

}  // namespace ttrace
