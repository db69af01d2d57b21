#include "activations/activations.h"

#include <algorithm>
#include <cmath>
#include <ranges>

#include "activations/counterparts.h"
#include "align/aligner.h"
#include "ttrace/calibration.h"

namespace ttrace {
namespace {

/// With a smaller angle between them, two tensors are the same quantity, right or wrong.
constexpr double kSameQuantity = 0.05;
/// A fault does not shrink by this much from one tensor to the next.
constexpr double kVanishes = 30;
constexpr double kRoundOffGrowth = 4;

/// A tensor of the reference, and the closest that the candidate has.
struct Pairing {
  const Tensor* ours = nullptr;
  Source source;
  Arrangement how;
  std::vector<Shard> shards;
  double angle = INFINITY;
  double error = INFINITY;  ///< For a gradient, whose factor is not yet known, the angle.
  double norm = 0;          ///< The reference's.
  bool by_weights = false;
  bool is_new = true;  ///< No earlier tensor of the reference has the same values.
  bool kept = true;
};

std::string values_of(const Tensor& tensor) {
  std::string key = to_string(tensor.shard_shape());
  for (const Shard& shard : tensor.shards) key += std::to_string(shard.record->checksum) + " ";
  return key;
}

class ActivationMatcher {
 public:
  ActivationMatcher(const Correspondence& runs, const Counterparts& counterparts,
                    Executor& executor)
      : runs_(runs), counterparts_(counterparts), aligner_(runs, layouts_, executor) {}

  std::vector<Pairing> forward() {
    std::vector<Pairing> found;
    for (const Tensor* ours : runs_.reference.tensors()) {
      if (ours->call < 0 || is_backward(ours->id.role) || is_pseudo_module(ours->id.module) ||
          !is_readable(*ours))
        continue;
      Pairing pairing = closest(*ours, counterparts_.by_weights(*ours));
      pairing.by_weights = !pairing.shards.empty() && has_fixed_meaning(*ours);
      if (!pairing.by_weights && pairing.error > kSameQuantity)
        pairing = closest(*ours, counterparts_.by_size(*ours));
      add(std::move(pairing), found);
    }
    sift(found);
    return found;
  }

  /// A gradient goes with its tensor, if that is the same module's in both runs.
  std::vector<Pairing> backward(const std::vector<Pairing>& forward) {
    std::map<TensorId, const Pairing*> by_id;
    for (const Pairing& pairing : forward) {
      if (pairing.kept && pairing.by_weights) by_id[pairing.ours->id] = &pairing;
    }
    std::vector<Pairing> found;
    for (const Tensor* ours : runs_.reference.tensors()) {
      const auto known = by_id.find(activation_of(ours->id));
      if (!is_backward(ours->id.role) || known == by_id.end() || !is_readable(*ours)) continue;
      const auto source = known->second->source.gradient(runs_.candidate);
      // A fused module's input gradient is the sum of its parts'.
      if (!source || (ours->id.role == Role::input_grad &&
                      !counterparts_.are_equivalent(runs_.reference.call(ours->call),
                                                    runs_.candidate.call(source->first().call))))
        continue;
      Arrangement how = known->second->how;
      how.adds_bias = false;
      Pairing pairing = measured(*ours, *source, how);
      pairing.by_weights = true;
      add(std::move(pairing), found);
    }
    sift(found);
    return found;
  }

 private:
  /// A module's first input and output mean the same in any implementation, but for those of a
  /// router or an expert. So do all results of the model.
  [[nodiscard]] bool has_fixed_meaning(const Tensor& ours) const {
    const RunGraph& run = runs_.reference;
    const CallNode& call = run.call(ours.call);
    if (call.parent < 0 && ours.id.role == Role::output) return true;
    const bool routes = call.children.size() == 1 && ours.id.role == Role::output &&
                        run.call(call.children.front()).module.ends_with(kTopkModule);
    const auto role_of = [](const Tensor* tensor) { return tensor->id.role; };
    return !routes && !run.is_expert(ours.id) &&
           *std::ranges::find(call.tensors, ours.id.role, role_of) == &ours;
  }

  Pairing measured(const Tensor& ours, const Source& source, const Arrangement& how) {
    const bool gathers = !source.pieces.front().features.empty();
    const std::tuple key(values_of(ours), values_of(source.first()), gathers, how);
    if (const auto known = close_.find(key); known != close_.end()) {
      Pairing same = known->second;
      same.ours = &ours;
      same.source = source;
      return same;
    }
    Pairing pairing{&ours, source, how};
    Tensor theirs{ours.id, source.shards(how, ours.shard_shape().size(), runs_.samples.candidate)};
    if (theirs.shards.empty()) return pairing;
    const auto found = aligner_.search({&ours, &theirs, {}, fixed_tolerance(0)}, Search::closest);
    if (!found || found->statistics().count == 0) return pairing;
    const Statistics& s = found->statistics();
    const auto bounded = [&](double value) {
      return s.non_finite > 0 || !(value < 1e6) ? 1e6 : value;
    };
    pairing.shards = std::move(theirs.shards);
    pairing.angle = bounded(s.error == 0 ? 0 : s.angle);
    pairing.error = is_backward(ours.id.role) ? pairing.angle : bounded(s.error);
    pairing.norm = s.reference_norm;
    if (pairing.angle < kSameQuantity) close_.emplace(key, pairing);
    return pairing;
  }

  /// What fitted this kind of tensor before is tried first, and is enough if it fits as well again.
  Pairing closest(const Tensor& ours, const std::vector<Source>& sources) {
    const std::string kind = kind_of(to_string(ours.id));
    const auto is_better = [](const Pairing& a, const Pairing& b) {
      return std::min(a.error, 2 * a.angle) < std::min(b.error, 2 * b.angle) / 2;
    };
    Pairing best{&ours};
    for (const Source& source : sources) {
      auto ways = source.arrangements(ours.shard_shape().size());
      if (const auto usual = usual_.find(kind); usual != usual_.end())
        std::ranges::stable_partition(ways,
                                      [&](const Arrangement& how) { return how == usual->second; });
      for (const Arrangement& how : ways) {
        if (Pairing pairing = measured(ours, source, how); is_better(pairing, best))
          best = std::move(pairing);
        if (best.error <= kRoundOffGrowth * round_off_) break;
      }
      if (best.error <= kRoundOffGrowth * round_off_) break;
    }
    if (best.angle < kSameQuantity) usual_[kind] = best.how;
    if (best.error <= kRoundOffGrowth * round_off_)
      round_off_ = std::min(std::max(round_off_, best.error), kSameQuantity / 4);
    return best;
  }

  void add(Pairing pairing, std::vector<Pairing>& found) {
    pairing.is_new = seen_.insert(pairing.ours->shards.front().record->checksum).second;
    if (!pairing.shards.empty()) found.push_back(std::move(pairing));
  }

  /// Whether `later` is made by code that had the tensor at hand.
  [[nodiscard]] bool may_follow(const Pairing& later, const Tensor& tensor) const {
    const RunGraph& run = runs_.reference;
    if (!later.kept || !later.by_weights || !later.is_new || !is_floating(later.ours->dtype()) ||
        element_count(later.ours->shard_shape()) < 8)
      return false;
    const int producer = run.producer_of(*later.ours);
    int call = leaves_call(tensor.id.role) ? run.call(tensor.call).parent : tensor.call;
    while (call >= 0 && call != producer) call = run.call(call).parent;
    return call == producer;
  }

  /// Drops the pairs that are not the same quantity. The next tensor shows that: it agrees.
  void sift(std::vector<Pairing>& pairings) const {
    std::vector<double> before;  // The error that was usual up to each.
    double usual = first_round_off();
    for (const Pairing& pairing : pairings) {
      before.push_back(usual);
      if (pairing.error <= kRoundOffGrowth * usual) usual = std::max(usual, pairing.error);
    }
    for (std::size_t i = pairings.size(); i-- > 0;) {
      Pairing& pairing = pairings[i];
      const bool is_number = is_floating(pairing.ours->dtype());
      if (pairing.error <= (is_number ? kRoundOffGrowth * before[i] : 0)) continue;
      const auto rest = std::span(pairings).subspan(i + 1);
      const auto next = std::ranges::find_if(
          rest, [&](const Pairing& later) { return may_follow(later, *pairing.ours); });
      if (!pairing.by_weights) {
        pairing.kept = is_number && pairing.error < kSameQuantity && next != rest.end() &&
                       pairing.error < kRoundOffGrowth * next->error;
      } else if (next != rest.end()) {
        pairing.kept = pairing.error < kVanishes * next->error ||
                       pairing.error * pairing.norm < kVanishes * next->error * next->norm;
      }
    }
  }

  [[nodiscard]] double first_round_off() const {
    const bool exact = runs_.reference.info().exact && runs_.candidate.info().exact;
    return exact ? 16 * epsilon(DType::f64)
                 : epsilon(coarser(runs_.reference.coarsest_dtype(false),
                                   runs_.candidate.coarsest_dtype(false))) /
                       2;
  }

  const Correspondence& runs_;
  const Counterparts& counterparts_;
  const LayoutMap layouts_;
  Aligner aligner_;
  double round_off_ = first_round_off();
  std::map<std::string, Arrangement> usual_;  ///< By kind.
  std::map<std::tuple<std::string, std::string, bool, Arrangement>, Pairing> close_;
  std::set<std::uint64_t> seen_;
};

}  // namespace

TranslatedActivations translate_activations(const Correspondence& runs, const Weights& weights,
                                            const Shapes& shapes,
                                            const std::vector<Conversion>& conversions,
                                            Executor& executor) {
  const Counterparts counterparts(weights, shapes, conversions);
  ActivationMatcher matcher(runs, counterparts, executor);
  const auto forward = matcher.forward();
  const auto backward = matcher.backward(forward);
  TranslatedActivations translated;
  double worst = epsilon(runs.candidate.coarsest_dtype(false)) / 4;
  for (const auto* pass : {&forward, &backward}) {
    for (const Pairing& pairing : *pass) {
      if (!pairing.kept) continue;
      translated.tensors.push_back({pairing.ours->id, pairing.shards, {}, pairing.ours->call});
      if (translated.first_wrong.empty() && pairing.error > kVanishes * worst)
        translated.first_wrong = pairing.ours->id.module;
      worst = std::max(worst, pairing.error);
    }
  }
  return translated;
}

}  // namespace ttrace
