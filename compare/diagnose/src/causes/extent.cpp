// A difference that is limited to some ranks or rows.
#include <algorithm>

#include "causes/causes.h"

namespace ttrace {

std::optional<Explanation> test_replicas_disagree(const Symptom& symptom) {
  if (!symptom.has_differing_replicas()) return std::nullopt;
  // The losses of different samples are no replicas.
  const auto is_uniform = [](const std::vector<Shard>& shards) {
    return std::ranges::all_of(shards, [&](const Shard& shard) {
      return shard.record->checksum == shards.front().record->checksum;
    });
  };
  if (is_activation(symptom.id.role) && is_scalar(symptom) &&
      std::ranges::all_of(symptom.in.batches.group(*symptom.pair.candidate), is_uniform))
    return std::nullopt;
  return {{Cause::replicas_disagree,
           Evidence{"replicas-disagree",
                    {{"tensor", symptom.id},
                     {"all", symptom.ranks == symptom.pair.candidate->ranks()},
                     {"ranks", symptom.ranks}}}}};
}

std::optional<Explanation> test_localized(const Symptom& symptom) {
  const Statistics& s = symptom.s;
  const bool few = s.rows >= 4 && s.bad_rows * 4 <= s.rows &&
                   s.other_rows_error <= symptom.comparison.tolerance.error;
  if (!few && symptom.ranks != symptom.pair.candidate->ranks()) {
    return {{Cause::localized,
             Evidence{"some-ranks", {{"tensor", symptom.id}, {"ranks", symptom.ranks}}}}};
  }
  if (!few && (s.rows < 16 || s.clean_rows * 5 < s.rows)) return std::nullopt;
  const auto differing = few ? s.bad_rows : std::min(s.differing_rows, s.rows - s.clean_rows);
  return {{Cause::localized, Evidence{"some-rows",
                                      {{"tensor", symptom.id},
                                       {"differing", differing},
                                       {"rows", s.rows},
                                       {"worst", worst_row(symptom)}}}}};
}

Evidence worst_row(const Symptom& symptom) {
  const ReplicaDifference& worst = symptom.comparison.replicas.front();
  const bool batched = symptom.alignment.reference.size() > 1 && symptom.pair.rows == nullptr;
  return Evidence{
      "worst-row",
      {{"index", worst.worst_index}, {"batched", batched}, {"microbatch", worst.worst_part}}};
}

}  // namespace ttrace
