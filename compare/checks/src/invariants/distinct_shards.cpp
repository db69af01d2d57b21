#include "measure/scan.h"
#include "replicas.h"

namespace ttrace {

/// Different parts of a weight must not start with the same random numbers.
CheckResult check_distinct_shards(const CheckInput& in, Turn turn) {
  constexpr std::int64_t kMinElements = 16;
  CheckResult checked;
  if (turn != Turn::distinct_shards || !in.is_first_step) return checked;
  for (const Tensor* weight : in.candidate.tensors()) {
    if (weight->id.role != Role::weight || !weight->missing().empty() ||
        element_count(weight->shard_shape()) < kMinElements || weight->shard_shape().size() < 2 ||
        declared_part(weight->shards.front()).empty() || in.runs.rules.ignores(weight->id) ||
        is_constant(in.executor, *weight))
      continue;
    ++checked.tested;
    std::map<std::uint64_t, const Shard*> holders;
    for (const Shard& shard : weight->shards) {
      const Shard& first = *holders.try_emplace(shard.record->checksum, &shard).first->second;
      if (declared_part(first) == declared_part(shard) || is_zero(in.executor, {&shard, 1}))
        continue;
      Finding& finding = checked.findings.emplace_back(
          finding_on(weight->id, Phase::setup, {first.rank, shard.rank}));
      finding.cause = Cause::repeated_shard;
      finding.evidence = {Evidence{"shards-start-equal"}};
      break;
    }
  }
  return checked;
}

}  // namespace ttrace
