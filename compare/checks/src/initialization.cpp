#include "initialization.h"

#include <algorithm>
#include <cmath>

#include "measure/moments.h"
#include "measure/scan.h"

namespace ttrace {
namespace {

/// With fewer numbers, two draws could be equal by chance, and their spread says nothing.
constexpr std::int64_t kMinDraws = 16;

Finding starting_fault(const TensorResult& weight, Cause cause, Evidence evidence) {
  Finding finding = finding_on(weight.id(), Phase::setup, weight.pair.candidate->ranks());
  finding.cause = cause;
  finding.evidence = {std::move(evidence)};
  return finding;
}

/// Unrelated values cannot show which rank holds which part, so this only counts.
std::size_t distinct_shards(const Tensor& weight) {
  std::set<std::uint64_t> checksums;
  for (const Shard& shard : weight.shards) {
    if (shard.record->bytes() > 0) checksums.insert(shard.record->checksum);
  }
  return checksums.size();
}

bool are_equal_regions(Executor& executor, const Assembly& whole, const Region& a,
                       const Region& b) {
  Box box(a.size());
  for (std::size_t dim = 0; dim < a.size(); ++dim) {
    if (!std::ranges::equal(a[dim], b[dim], {}, &Slice::size, &Slice::size)) return false;
    for (std::size_t i = 0; i < a[dim].size(); ++i)
      box[dim].push_back({a[dim][i].begin, b[dim][i].begin, a[dim][i].size()});
  }
  const Statistics s =
      measure(executor, {{whole}, {whole}, {{0, 0, {box}}}}, {.rows_are_dim0 = true})
          .front()
          .statistics;
  return s.count >= kMinDraws && s.reference_norm > 0 && s.error == 0 && !s.misaligned;
}

/// FSDP gathers a weight for the forward pass. Its final value shows how it is sharded at rest.
bool repeats_at_rest(const CheckInput& in, const TensorResult& weight, const Assembly& whole) {
  const Tensor* resting = in.candidate.find(weight.id(), Role::final_value);
  const auto parts = resting != nullptr && resting->missing().empty()
                         ? assemble(resting->shards, weight.layout().candidate)
                         : std::nullopt;
  if (!parts || parts->shape != whole.shape || parts->tiles.size() <= whole.tiles.size())
    return false;
  return std::ranges::any_of(std::span(parts->tiles).subspan(1), [&](const Tile& tile) {
    // Flat shards are cut from a weight that was drawn whole.
    return tile.region != parts->tiles.front().region &&
           are_equal_regions(in.executor, whole, parts->tiles.front().region, tile.region);
  });
}

std::optional<Evidence> other_distribution(const CheckInput& in, const Alignment& alignment) {
  const auto [ours, theirs, difference] = moments_of(alignment, 1);
  const bool constant = ours.variance == 0 && theirs.variance == 0;
  if (ours.count < kMinDraws && !constant) return std::nullopt;
  // Half as much again as normal numbers would need, for distributions with heavier tails.
  const double chance =
      1.5 * in.results.tolerances.model().margins.deviations() / std::sqrt(ours.count);
  const double spread = std::sqrt(ours.variance + theirs.variance);
  if (std::abs(ours.mean - theirs.mean) <= chance * spread &&
      !(std::abs(std::log(theirs.variance / ours.variance)) / 2 > chance + 0.01))
    return std::nullopt;
  return Evidence{"other-initialization",
                  {{"mean", theirs.mean},
                   {"deviation", std::sqrt(theirs.variance)},
                   {"reference_mean", ours.mean},
                   {"reference_deviation", std::sqrt(ours.variance)}}};
}

std::optional<Finding> own_fault(const CheckInput& in, const TensorResult& weight) {
  const Tensor& theirs = *weight.pair.candidate;
  const Alignment alignment = in.alignment(weight);
  const Assembly& whole = alignment.candidate.front();
  const std::size_t distinct = distinct_shards(theirs);
  if (distinct > whole.tiles.size())
    return starting_fault(weight, Cause::replicas_disagree, Evidence{"replicas-start-apart"});
  if (element_count(theirs.shard_shape()) >= kMinDraws && !is_constant(in.executor, theirs) &&
      (distinct < whole.tiles.size() || repeats_at_rest(in, weight, whole)))
    return starting_fault(weight, Cause::repeated_shard, Evidence{"shards-start-equal"});
  if (auto evidence = other_distribution(in, alignment))
    return starting_fault(weight, Cause::initialization, std::move(*evidence));
  return std::nullopt;
}

/// Pipeline stages or experts' ranks that share a seed draw the same weights for different layers.
/// That is only worth a note: they get other inputs, and so part with the first update.
bool repeats_weight(const CheckInput& in, const TensorResult& weight, const TensorResult& earlier) {
  const Tensor& theirs = *weight.pair.candidate;
  return weight.tensor().shards.front().record->checksum !=
             earlier.tensor().shards.front().record->checksum &&
         !theirs.ranks_without(*earlier.pair.candidate).empty() &&
         element_count(theirs.shard_shape()) >= kMinDraws && !is_constant(in.executor, theirs);
}

}  // namespace

CheckResult check_own_initialization(const CheckInput& in) {
  CheckResult checked;
  std::map<std::uint64_t, const TensorResult*> by_values;
  for (const TensorResult& result : in.results.all) {
    if (result.id().role != Role::weight || !result.comparison) continue;
    const auto checksum = result.pair.candidate->shards.front().record->checksum;
    const auto [same, is_new] = by_values.try_emplace(checksum, &result);
    if (result.status != Status::failed) continue;
    if (auto finding = own_fault(in, result)) checked.findings.push_back(std::move(*finding));
    if (!is_new && checked.notes.empty() && repeats_weight(in, result, *same->second)) {
      checked.notes = {Evidence{
          "weights-start-equal",
          {{"name", parameter_name(result.id())}, {"other", parameter_name(same->second->id())}}}};
    }
  }
  return checked;
}

}  // namespace ttrace
