#include "checks/check.h"

namespace ttrace {
namespace {

std::optional<Assembly> shard_alone(const Shard& shard) {
  return shard.record->missing.empty() ? assemble({&shard, 1}, {.source = LayoutSource::rule})
                                       : std::nullopt;
}

std::optional<Finding> compare_recomputed(const CheckInput& in, const Tensor& tensor,
                                          const Shard& first, const Shard& again) {
  auto ours = shard_alone(first);
  auto theirs = shard_alone(again);
  if (!ours || !theirs) return std::nullopt;
  Finding finding = finding_on(tensor.id, Phase::backward, {again.rank});
  if (ours->shape == theirs->shape) {
    // The tolerance depends on the tensor's depth in the reference, if that has it.
    const Tensor* known = in.reference.find(tensor.id);
    const Tensor unplaced{.id = tensor.id, .shards = {first}};
    const auto tolerance = in.results.tolerances.computed(known != nullptr ? *known : unplaced);
    const Comparison comparison =
        compare_aligned(in.executor, {&tensor, &tensor, {}, tolerance},
                        Alignment::of(std::move(*ours), std::move(*theirs)));
    if (comparison.passes()) return std::nullopt;
    finding = finding_on(tensor.id, Phase::backward, comparison);
    finding.excess = excess_of(comparison);
  }
  finding.subject = finding.module = in.candidate.module_of(in.candidate.producer_of(tensor));
  finding.tensor = again.record->id;
  finding.cause = Cause::recompute_differs;
  finding.evidence = {
      Evidence{"recompute-differs", {{"microbatch", again.microbatch}, {"tensor", tensor.id}}}};
  finding.operation = dropout_of(again);
  return finding;
}

}  // namespace

/// A recomputed tensor must be what the forward pass made. Only the first that is not is a finding.
CheckResult check_recomputation(const CheckInput& in, Turn turn) {
  if (turn != Turn::recomputation) return {};
  std::int64_t tested = 0;
  for (const Tensor* tensor : in.candidate.tensors()) {
    if (tensor->recomputed.empty() || in.runs.rules.ignores(tensor->id)) continue;
    ++tested;
    std::map<std::pair<int, int>, const Shard*> originals;
    for (const Shard& shard : tensor->shards)
      originals.try_emplace({shard.rank, shard.microbatch}, &shard);
    for (const Shard& again : tensor->recomputed) {
      const Shard* first = originals[{again.rank, again.microbatch}];
      if (first == nullptr || first->record->checksum == again.record->checksum) continue;
      if (auto finding = compare_recomputed(in, *tensor, *first, again)) return {{*finding}};
    }
  }
  return {.tested = tested};
}

}  // namespace ttrace
