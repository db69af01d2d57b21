// Causes that the candidate's values show on their own.
#include <algorithm>

#include "causes/causes.h"
#include "measure/scan.h"

namespace ttrace {

std::optional<Explanation> test_non_finite(const Symptom& symptom) {
  if (symptom.s.non_finite == 0) return std::nullopt;
  return {{Cause::non_finite,
           Evidence{"non-finite", {{"tensor", symptom.id}, {"count", symptom.s.non_finite}}}}};
}

std::optional<Explanation> test_zeros(const Symptom& symptom) {
  if (symptom.s.reference_norm == 0 || symptom.ranks.empty()) return std::nullopt;
  std::vector<Shard> failing = symptom.pair.candidate->shards;
  std::erase_if(failing, [&](const Shard& shard) {
    return !std::ranges::binary_search(symptom.ranks, shard.rank);
  });
  if (!is_zero(symptom.in.executor, failing)) return std::nullopt;
  return {{Cause::zeros, Evidence{"zeros",
                                  {{"tensor", symptom.id},
                                   {"ranks", symptom.ranks},
                                   {"update", symptom.id.role == Role::update}}}}};
}

std::optional<Explanation> test_zero_microbatch(const Symptom& symptom) {
  const Alignment& all = symptom.alignment;
  if (symptom.s.reference_norm == 0 || all.candidate.size() < 2) return std::nullopt;
  const auto is_empty = [&](const Tile& tile) {
    return is_zero(symptom.in.executor, tile.replicas.front().holders);
  };
  for (const auto& link : all.links) {
    const auto& tiles = all.candidate[link.candidate].tiles;
    if (link.reference != symptom.comparison.replicas.front().worst_part || tiles.empty() ||
        !std::ranges::all_of(tiles, is_empty))
      continue;
    const int microbatch = tiles.front().replicas.front().holders.front().microbatch;
    return {{Cause::zeros,
             Evidence{"zero-microbatch", {{"tensor", symptom.id}, {"microbatch", microbatch}}}}};
  }
  return std::nullopt;
}

std::optional<Explanation> test_low_precision(const Symptom& symptom) {
  const Tensor& theirs = *symptom.pair.candidate;
  if (theirs.dtype() != theirs.real_dtype()) {  // Only a cast of integers changes a twin.
    const DType coarse = theirs.coarsest(&TwinDTypes::lineage);
    const DType fine = symptom.pair.reference->coarsest(&TwinDTypes::lineage);
    if (epsilon(coarse) <= std::max(epsilon(fine), epsilon(theirs.real_dtype())) ||
        symptom.s.error < epsilon(coarse) / 64)
      return std::nullopt;
    return {{Cause::low_precision,
             Evidence{"coarser-digits",
                      {{"tensor", symptom.id}, {"candidate", coarse}, {"reference", fine}}}}};
  }
  const auto dtype = narrower_dtype(symptom.in.executor, theirs);
  if (!dtype || narrower_dtype(symptom.in.executor, *symptom.pair.reference) ||
      symptom.s.error > 4 * epsilon(*dtype))
    return std::nullopt;
  return {{Cause::low_precision,
           Evidence{"low-precision",
                    {{"tensor", symptom.id}, {"stored", theirs.dtype()}, {"digits", *dtype}}}}};
}

std::optional<Explanation> test_own_start(const Symptom& symptom) {
  if (symptom.id.role != Role::weight || symptom.id.step > 0 || symptom.s.angle < 0.9)
    return std::nullopt;
  return {{Cause::initialization, Evidence{"unrelated-weight"}}};
}

std::optional<Explanation> test_update_rule(const Symptom& symptom) {
  const Role role = symptom.id.role;
  if (role != Role::update && role != Role::state && role != Role::master) return std::nullopt;
  const Tensor* gradient = symptom.in.reference.find(symptom.id, Role::gradient);
  if (gradient == nullptr || symptom.in.results.all[gradient->index].status != Status::matched)
    return std::nullopt;
  return {{Cause::update_rule, Evidence{"update-differs", {{"tensor", symptom.id}}}}};
}

}  // namespace ttrace
