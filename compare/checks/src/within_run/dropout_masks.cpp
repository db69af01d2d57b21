#include <algorithm>
#include <cmath>

#include "checks/check.h"
#include "masks.h"

namespace ttrace {
namespace {

/// With fewer drops in common, two masks could be the same by chance.
constexpr std::int64_t kMinDrops = 16;
/// Shards come by rank and microbatch, and those that share a sample lie near each other.
constexpr std::size_t kNeighbours = 256;

/// Data- and context-parallel ranks hold other tokens, and frameworks seed them alike by default.
bool hold_other_tokens(const CheckInput& in, const Shard& a, const Shard& b) {
  const auto context_index = [&](const Shard& shard) {
    for (const Coordinate& at : in.candidate.axes(shard.rank)) {
      if (in.candidate.axis_role(at) == NameRole::context) return at.index;
    }
    return 0;
  };
  return !in.runs.samples.candidate.share_samples(a, b).value_or(false) ||
         context_index(a) != context_index(b);
}

/// Compares the masks of two shards, by their indices.
void compare_mask_pair(const CheckInput& in, const Tensor& inputs, const Tensor& masks,
                       std::size_t a, std::size_t b, CheckResult& checked) {
  const Shard& ours = inputs.shards[a];
  const Shard& theirs = inputs.shards[b];
  if (ours.microbatch != theirs.microbatch || ours.record->shape != theirs.record->shape ||
      ours.record->sketch != theirs.record->sketch)
    return;
  const MaskAgreement masked = compare_masks(masks.shards[a], masks.shards[b]);
  const bool same = masked.differing == 0 && masked.both_dropped >= kMinDrops;
  if (hold_other_tokens(in, ours, theirs)) {
    if (same) checked.notes = {Evidence{"ranks-share-masks"}};
    return;
  }
  const Sums sums = ours.record->sketch
                        ? difference(ours.sketch().rows, theirs.sketch().rows)
                        : difference(ours.values(), theirs.values(), ours.record->stored().size());
  const bool replicas = sums.dd == 0;
  const bool shards = std::sqrt(sums.dd / sums.rr) > 8 * epsilon(in.results.tolerances.dtype());
  if (!(replicas && masked.differing > 0) && !(shards && same)) return;

  const std::vector ranks = {ours.rank, theirs.rank};
  Finding& finding = checked.findings.emplace_back(finding_on(masks.id, Phase::forward, ranks));
  finding.subject = finding.module = in.candidate.module_of(in.candidate.producer_of(masks));
  finding.cause = replicas ? Cause::replicas_disagree : Cause::shared_mask;
  finding.evidence = {
      replicas
          ? Evidence{"masks-differ",
                     {{"ranks", ranks}, {"differing", masked.differing}, {"total", masked.seen}}}
          : Evidence{"shared-mask", {{"ranks", ranks}, {"dropped", masked.both_dropped}}}};
  finding.operation = dropout_of(masks.shards[a]);
}

}  // namespace

/// Replicas must draw the same dropout mask, and shards different ones. Only the first fault is a
/// finding: after it, replicas no longer look like replicas.
CheckResult check_dropout_masks(const CheckInput& in, Turn turn) {
  CheckResult checked;
  if (turn != Turn::dropout_masks) return checked;
  for (const Tensor* masks : in.candidate.tensors()) {
    if (masks->id.role != Role::output || !masks->id.module.ends_with(kDropoutModule)) continue;
    TensorId id = masks->id;
    id.role = Role::input;
    const Tensor* inputs = in.candidate.find(id);
    if (inputs == nullptr || inputs->shards.size() != masks->shards.size() ||
        !inputs->missing().empty() || !masks->missing().empty() || in.runs.rules.ignores(id)) {
      continue;
    }
    checked.tested = ++checked.audited_masks;
    for (std::size_t b = 0; b < masks->shards.size(); ++b) {
      for (std::size_t a = b > kNeighbours ? b - kNeighbours : 0; a < b; ++a) {
        compare_mask_pair(in, *inputs, *masks, a, b, checked);
        if (!checked.findings.empty()) return checked;
      }
    }
  }
  return checked;
}

}  // namespace ttrace
