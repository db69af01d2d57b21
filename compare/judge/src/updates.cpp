#include <algorithm>

#include "parameters.h"

namespace ttrace {
namespace {

/// With this error in its gradient, a good part of an update's signs are arbitrary.
constexpr double kAllNoise = 0.5;

/// The id of one of the optimizer's moments for the parameter of an update, if the run has it.
std::optional<TensorId> moment_of(const RunGraph& run, const TensorId& id, NameRole moment) {
  const Tensor* state = run.find_state(id, moment);
  return state != nullptr ? std::optional(state->id) : std::nullopt;
}

/// Gives each shard of an update the shard of each moment that holds the same elements.
Tensor with_moments(Tensor update, const std::array<const Tensor*, 2>& moments) {
  for (std::size_t which = 0; which < moments.size(); ++which) {
    const Tensor* moment = moments.at(which);
    if (moment == nullptr || !moment->missing().empty()) continue;
    std::multimap<int, const Shard*> by_rank;
    for (const Shard& other : moment->shards) by_rank.emplace(other.rank, &other);
    std::map<std::pair<std::uint64_t, Slice>, const Shard*> by_update;
    for (Shard& shard : update.shards) {
      const auto [begin, end] = by_rank.equal_range(shard.rank);
      const auto found = std::find_if(begin, end, [&](const auto& entry) {
        const RecordView& other = *entry.second->record;
        return other.shape == shard.record->shape && other.range == shard.record->range;
      });
      if (found == end) continue;
      shard.moments.at(which) = found->second;
      by_update.try_emplace({shard.record->checksum, shard.record->range}, found->second);
    }
    // A replica may get its update from the one rank that keeps the state.
    for (Shard& shard : update.shards) {
      if (shard.moments.at(which) == nullptr)
        shard.moments.at(which) = by_update[{shard.record->checksum, shard.record->range}];
    }
  }
  return update;
}

}  // namespace

/// Adam's update is about the sign of the gradient, so round-off flips it wherever the gradient is
/// small. It is judged where the two runs' moments, or else their gradients, agree.
std::optional<NotJudged> ParameterJudge::judge_update(TensorResult& result) {
  const TensorId& id = result.id();
  compare(result, fixed_tolerance(1e300));
  if (!result.comparison) return std::nullopt;
  const Statistics whole = result.statistics();
  double& difference = update_differences_[parameter_name(id)];
  for (const ReplicaDifference& replica : result.comparison->replicas)
    difference = std::max(difference, Allowances::carried_difference(&replica.statistics));
  if (whole.reference_norm == 0 && result.comparison->passes() && difference == 0)
    return NotJudged{Status::excused, Evidence{"zero-update"}};
  if (follows_round_off(id)) return NotJudged{Status::excused, Evidence{"update-of-noise"}};

  std::vector<TensorId> sources = {id};
  sources.front().role = Role::gradient;
  const auto moment = moment_of(reference_, id, NameRole::first_moment);
  if (moment && state_.runs.candidate.find(*moment) != nullptr)
    sources.insert(sources.begin(), *moment);
  const TensorPair all_elements = result.pair;
  const PairLayout layout = result.layout();
  for (const TensorId& source : sources) {
    result.pair = where_moments_agree(all_elements, source, whole);
    result.comparison = state_.aligner.compare(result.pair, layout);
    if (!result.comparison) return std::nullopt;
    if (const Statistics* followed = state_.results.statistics(source);
        whole.sketch_width > 0 && Allowances::update_error(followed, 0) > kAllNoise &&
        state_.results.find(source)->status == Status::matched)
      return NotJudged{Status::excused, Evidence{"update-of-noise"}};
    // A moment that was left out of the comparison may be wrong, and hide the update with it.
    const auto count = result.statistics().count;
    if (state_.results.statistics(source) == nullptr && 2 * count < whole.count) continue;
    if (count > 0 || whole.count == 0) return std::nullopt;
    return NotJudged{Status::excused, Evidence{"update-of-noise"}};
  }
  return NotJudged{Status::inconclusive, Evidence{"update-of-unchecked-gradient"}};
}

/// Leaves out the elements in which `first`, the first moment or the gradient, differs between the
/// runs, or the second moment does. `whole` is of the update with all its elements.
TensorPair ParameterJudge::where_moments_agree(TensorPair pair, const TensorId& first,
                                               const Statistics& whole) {
  const TensorId& id = pair.reference->id;
  TensorResults& results = state_.results;
  auto second = moment_of(reference_, id, NameRole::second_moment);
  if (second && first.role != Role::state && results.statistics(*second) == nullptr) second.reset();

  const auto attach = [&](const RunGraph& run, const Tensor& update) {
    return &results.updates_with_moments.emplace_back(
        with_moments(update, {run.find(first), second ? run.find(*second) : nullptr}));
  };
  pair.reference = attach(reference_, *pair.reference);
  pair.candidate = attach(state_.runs.candidate, *pair.candidate);
  pair.options.agreement = state_.tolerances.agreement();
  if (first.role == Role::gradient) pair.options.moment_scale = gradient_scale();

  // An update is a difference of two stored weights, and has their rounding.
  const DType stored = state_.tolerances.allowances.master_dtype(id);
  const Statistics* weight = results.statistics(id, Role::weight);
  // Where nearly all of an update is rounded away, one run may move a weight by its last digit and
  // the other not at all.
  if (weight != nullptr) pair.options.floor = 2 * epsilon(stored) * weight->reference_rms();
  const double size = std::max(whole.reference_norm, pair.options.floor);
  const double rounding =
      weight == nullptr || size == 0 ? 0 : epsilon(stored) * weight->reference_norm / size;
  const double inherited =
      Allowances::update_error(results.statistics(first), state_.tolerances.expected_error());
  const auto rounds_to_nearest = [&](const RunGraph& run) {
    const Tensor* master = run.find(id, Role::master);
    return master != nullptr && master->dtype() == stored && run.info().has_settings &&
           !run.info().draws_outside_model;
  };
  const bool rounds_alike =
      rounds_to_nearest(reference_) && rounds_to_nearest(state_.runs.candidate);
  pair.tolerance =
      whole.sketch_width > 0
          ? state_.tolerances.sketched_update(*pair.reference, inherited, rounding)
          : state_.tolerances.update(*pair.reference, inherited, rounding, rounds_alike);
  return pair;
}

}  // namespace ttrace
