#include "judge/results.h"

#include <algorithm>
#include <cmath>

namespace ttrace {

bool TensorResult::can_be_substituted() const {
  const Tensor* theirs = pair.candidate;
  return (phase == Phase::forward || phase == Phase::backward) && theirs != nullptr &&
         is_floating(theirs->dtype()) && size_of(theirs->dtype()) > 1 && !of_expert &&
         !is_pseudo_module(id().module);
}

bool TensorResult::was_substituted() const {
  // Values that match the reference can be far from their substitute only if that is wrong.
  const double farthest =
      status == Status::matched ? 0.25 + comparison.value().tolerance.row : INFINITY;
  return pair.candidate != nullptr &&
         std::ranges::all_of(pair.candidate->shards, [&](const Shard& shard) {
           return shard.record->replaced ? *shard.record->replaced <= farthest
                                         : shard.record->stored().size() == 0;
         });
}

const TensorResult* TensorResults::find(const TensorId& id) const {
  const Tensor* tensor = reference->find(id);
  return tensor != nullptr && tensor->index < all.size() ? &all[tensor->index] : nullptr;
}

const Statistics* TensorResults::statistics(const TensorId& id) const {
  const TensorResult* result = find(id);
  return result != nullptr && result->comparison ? &result->statistics() : nullptr;
}

const Statistics* TensorResults::statistics(TensorId id, Role role) const {
  id = weight_of(std::move(id));
  id.role = role;
  return statistics(id);
}

double TensorResults::share_of_movement() const {
  std::optional<double> worst;
  for (const TensorResult& result : all) {
    if (result.id().role != Role::master || !result.comparison ||
        result.tensor().shard_shape().size() < 2)
      continue;
    const Statistics* update = statistics(result.id(), Role::update);
    if (update == nullptr || update->reference_norm == 0) continue;
    worst =
        std::max(worst.value_or(0), result.statistics().difference_norm / update->reference_norm);
  }
  return Allowances::share_of_movement(worst, tolerances.expected_error());
}

void TensorResults::exempt(std::vector<Exemption> exemptions) {
  for (auto& [index, status, reason] : exemptions) {
    all[index].status = status;
    all[index].reason = std::move(reason);
    // What differs under a waiver is still where the next step starts from.
    if (status != Status::waived) all[index].comparison.reset();
  }
}

}  // namespace ttrace
