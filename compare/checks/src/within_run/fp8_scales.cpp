#include <algorithm>

#include "checks/check.h"
#include "measure/scan.h"

namespace ttrace {
namespace {

bool is_scale_buffer(const CheckInput& in, const TensorId& id) {
  return id.role == Role::buffer &&
         in.reference.info().role_of(NameOf::buffer, id.path) == NameRole::scale;
}

/// The ranks that disagree on a scale: the buffer's values, or else the one stored with a tensor.
std::set<int> ranks_with_other_scales(const CheckInput& in, const TensorResult& result,
                                      bool buffer) {
  const auto& shards = result.pair.candidate->shards;
  const auto has_scale = [](const Shard& shard) { return shard.record->scale.has_value(); };
  // Scales for each row or block are sliced like their tensor.
  const auto cuts = [](const auto& part) { return part.split.cuts(); };
  const bool sliced = std::ranges::any_of(result.layout().candidate.factors, cuts) ||
                      std::ranges::any_of(shards.front().record->layout, cuts);
  std::set<int> ranks;
  if (buffer ? sliced : std::ranges::none_of(shards, has_scale)) return ranks;
  for (const Shard& shard : shards) {
    const Shard& first = *std::ranges::find_if(shards, [&](const Shard& other) {
      return buffer || (other.microbatch == shard.microbatch &&
                        (!is_activation(result.id().role) ||
                         in.runs.samples.candidate.share_samples(other, shard).value_or(true)));
    });
    const bool differs =
        buffer ? first.record->checksum != shard.record->checksum
               : !shard.record->layout.empty() && first.record->scale != shard.record->scale;
    if (differs) ranks.insert({first.rank, shard.rank});
  }
  return ranks;
}

/// One scale can lack its last digits by chance, but not all of one name.
std::vector<Finding> rounded_scales(const CheckInput& in) {
  constexpr std::size_t kMinCount = 4;
  std::map<std::string, std::vector<const TensorResult*>> by_name;
  for (const TensorResult& result : in.results.all) {
    if (result.comparison && is_scale_buffer(in, result.id()) &&
        size_of(result.tensor().real_dtype()) >= 4 && !narrower_dtype(in.executor, result.tensor()))
      by_name[result.id().path].push_back(&result);
  }
  const auto rounded = [&](const TensorResult* scale) {
    // A scale that was never updated has few digits too, but is far off.
    return scale->statistics().error < 0.25 && narrower_dtype(in.executor, *scale->pair.candidate);
  };
  for (const auto& [name, scales] : by_name) {
    if (scales.size() < kMinCount || !std::ranges::all_of(scales, rounded)) continue;
    Finding finding = finding_on(scales[0]->id(), Phase::setup, scales[0]->comparison.value());
    finding.cause = Cause::low_precision;
    finding.tensors = static_cast<int>(scales.size());
    finding.evidence = {Evidence{"rounded-scales", {{"count", scales.size()}}}};
    return {finding};
  }
  return {};
}

}  // namespace

/// Ranks that share an FP8 scale must have it to the last bit, and with all its digits. A scale
/// that is a little off hides in FP8's own round-off.
CheckResult check_fp8_scales(const CheckInput& in, Turn turn) {
  if (turn != Turn::fp8_scales) return {};
  std::vector<Finding> findings;
  for (const TensorResult& result : in.results.all) {
    if (!result.comparison) continue;
    const bool buffer = is_scale_buffer(in, result.id());
    const auto ranks = ranks_with_other_scales(in, result, buffer);
    if (ranks.empty()) continue;
    Finding& finding = findings.emplace_back(
        finding_on(result.id(), result.phase, std::vector(ranks.begin(), ranks.end())));
    finding.cause = Cause::replicas_disagree;
    finding.evidence = {Evidence{
        "scales-differ", {{"ranks", finding.ranks}, {"buffer", buffer}, {"tensor", result.id()}}}};
  }
  return {findings.empty() ? rounded_scales(in) : findings};
}

}  // namespace ttrace
