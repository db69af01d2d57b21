#include "causes/causes.h"

namespace ttrace {
namespace {

Explanation first_cause(const Symptom& symptom) {
  // The most specific come first.
  for (CauseTest* test :
       {test_non_finite, test_zeros, test_zero_microbatch, test_missing_reduction, test_scale,
        test_scale_by_microbatch, test_permuted, test_stale, test_low_precision,
        test_repeated_shard, test_replicas_disagree, test_localized}) {
    if (auto explanation = test(symptom)) return std::move(*explanation);
  }
  return {Cause::unexplained,
          Evidence{"unexplained", {{"tensor", symptom.id}, {"worst", worst_row(symptom)}}}};
}

}  // namespace

Finding explain(const CheckInput& in, const TensorResult& failed) {
  const TensorId& id = failed.id();
  Finding finding = finding_on(id, failed.phase, failed.comparison.value());
  if (id.module.ends_with(kTopkModule) && id.role == Role::output) {
    const Statistics& s = failed.statistics();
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
  finding.factor = found->factor;
  return finding;
}

}  // namespace ttrace
