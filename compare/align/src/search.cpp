#include <algorithm>

#include "align/aligner.h"
#include "ttrace/calibration.h"

namespace ttrace {
namespace {

/// A layout whose first few rows are this close gets a full pass at once.
constexpr double kPromising = 0.25;

/// How a few rows differ under a layout.
struct Probe {
  const PairLayout* layout;
  double error = 0;
  double angle = 0;
  bool tested = false;  ///< In a full pass.
};

Probe probe_rows(Executor& executor, const Alignment& alignment, MeasureOptions options,
                 const PairLayout& layout) {
  options.probe = true;
  Probe worst{&layout};
  for (const ReplicaDifference& replica : measure(executor, alignment, options)) {
    const Statistics& s = replica.statistics;
    worst.error = std::max(worst.error, s.non_finite > 0 ? 1e30 : std::min(s.error, 1e30));
    worst.angle = std::max(worst.angle, s.non_finite > 0 ? 1 : s.angle);
  }
  return worst;
}

/// Where neighbouring rows are alike, a wrong layout can pass too, if barely.
bool is_convincing(const Comparison& found) {
  return found.passes() && found.statistics().error <= found.tolerance.error / 3;
}

/// A sum of replicas that have diverged often points the right way too, but it is too long.
bool is_closer(const Comparison& found, const Comparison& other) {
  const Statistics& ours = found.statistics();
  const Statistics& theirs = other.statistics();
  const bool sums = found.layout.candidate.partial() && !other.layout.candidate.partial();
  return ours.angle < (0.8 * theirs.angle) - 1e-6 &&
         (!sums || ours.error < theirs.error || ours.angle < found.tolerance.error);
}

/// Among many layouts, an unusual one comes a little closer to a wrong tensor by chance.
bool is_likelier(const Comparison& found, const Comparison& other, const LayoutMap& known) {
  const InferredLayout& ours = found.layout.candidate;
  const InferredLayout& theirs = other.layout.candidate;
  const bool familiar = known.is_familiar(ours);
  if (familiar == known.is_familiar(theirs) || ours.partial() || theirs.partial())
    return is_closer(found, other);
  const Comparison& unusual = familiar ? other : found;
  const Statistics& usual = (familiar ? found : other).statistics();
  const bool unusual_wins =
      unusual.statistics().error < usual.error / 2 ||
      unusual.statistics().angle < std::min(unusual.tolerance.error, usual.angle / 2);
  return unusual_wins != familiar;
}

}  // namespace

std::optional<Comparison> Aligner::search(const TensorPair& pair, Search mode) const {
  const TensorId& id = pair.reference->id;
  std::optional<Comparison> best;
  const auto last = known_.by_kind.find(kind_of(to_string(id)));
  if (last != known_.by_kind.end() && mode <= Search::layout && !rules_.layout(id)) {
    best = compare(pair, last->second);
    if (best && (is_convincing(*best) || mode != Search::thorough)) return best;
  }
  const auto has_passed = [&] { return passes(best) && mode != Search::closest; };
  // Gives a layout a full pass, and says whether that ends the search.
  const auto try_fully = [&](const PairLayout& layout) {
    auto found = compare(pair, layout);
    if (!found) return false;
    const bool passed = found->passes() && mode != Search::closest;
    if (has_passed() && !(passed && found->statistics().error < best->statistics().error / 2))
      return false;
    if (passed || !best || is_likelier(*found, *best, known_)) best = std::move(found);
    return passed && (is_convincing(*best) || mode != Search::thorough);
  };

  const auto all = possible_layouts(pair, mode);
  if (all.size() == 1 && mode == Search::quick) return compare(pair, all.front());
  std::vector<Probe> probes;
  for (const PairLayout& layout : all) {
    Probe probe{&layout};
    if (all.size() > 1) {
      const auto alignment = align(pair, layout);
      if (!alignment) continue;
      probe = probe_rows(executor_, *alignment, pair.options, layout);
    }
    const double worth = has_passed() ? best->statistics().error / 2 : kPromising;
    probe.tested = probe.error < worth && mode != Search::closest;
    if (probe.tested && try_fully(layout)) return best;
    probes.push_back(probe);
  }
  if (probes.empty() || mode == Search::likely || has_passed()) return best;

  // A few rows cannot tell layouts apart that are about as close, so each of those gets a full
  // pass. Where the closest is far off, the tensor is noise or wrong, and any layout will do.
  const double least = std::ranges::min(probes, {}, &Probe::error).error;
  const double narrowest = std::ranges::min(probes, {}, &Probe::angle).angle;
  int far_passes = 0;
  for (Probe& probe : probes) {
    const bool near = probe.error <= (2 * least) + 1e-6 || probe.angle <= (1.1 * narrowest) + 1e-6;
    if (probe.tested || !near) continue;
    if (probe.error > 0.5 && probe.angle > 0.5 && ++far_passes > 4 && probe.error > least) continue;
    probe.tested = true;
    if (try_fully(*probe.layout)) return best;
  }
  if (best && !has_passed() && !known_.is_familiar(best->layout.candidate)) {
    std::erase_if(probes, [&](const Probe& probe) {
      return probe.tested || !known_.is_familiar(probe.layout->candidate);
    });
    if (!probes.empty()) try_fully(*std::ranges::min(probes, {}, &Probe::angle).layout);
  }
  return best;
}

}  // namespace ttrace
