#include "clipping.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "graph/settings.h"

namespace ttrace {
namespace {

/// One for each rank that recorded its norm.
std::span<const Shard> norms_of(const RunGraph& run) {
  const Tensor* norm = run.find({.step = run.step(), .role = Role::grad_norm});
  if (norm == nullptr || !norm->missing().empty()) return {};
  return norm->shards;
}

double clip_factor_of(const Shard& norm, const RunGraph& run, const CheckInput& in) {
  const auto gradient = std::ranges::find(in.results.all, Role::gradient,
                                          [](const TensorResult& r) { return r.id().role; });
  if (gradient == in.results.all.end()) return 1;
  double size = 0;
  widen(norm.values(), {&size, 1});
  const OptimizerSettings settings = settings_of(run, gradient->id());
  const double limit = settings.find("max_grad_norm").value_or(INFINITY);
  size += 1e-6;  // As clip_grad_norm_ does. Exact mode would show it.
  return size > limit && !settings.find("clips_in_step") ? limit / size : 1;
}

Alignment divided_by_rank(Alignment alignment, const std::map<int, double>& factors) {
  for (auto& part : alignment.candidate) {
    for (Tile& tile : part.tiles) {
      for (ShardSum& replica : tile.replicas) {
        for (Term& term : replica.terms) {
          if (factors.contains(term.shard.rank)) term.weight /= factors.at(term.shard.rank);
        }
      }
    }
  }
  return alignment;
}

}  // namespace

double clip_factor(const RunGraph& run, const CheckInput& in) {
  const auto norms = norms_of(run);
  return norms.empty() ? 1 : clip_factor_of(norms.front(), run, in);
}

std::vector<Finding> without_effect_of_clipping(const CheckInput& in,
                                                std::vector<Finding> findings) {
  const double effect = clip_factor(in.candidate, in) / clip_factor(in.reference, in);
  const auto is_effect = [&](const Finding& finding) {
    return finding.factor && std::abs(*finding.factor - effect) < std::abs(1 - effect) / 10;
  };
  if (!std::ranges::all_of(findings, is_effect)) std::erase_if(findings, is_effect);
  return findings;
}

std::vector<const TensorResult*> without_effect_of_unequal_clipping(
    const CheckInput& in, std::vector<const TensorResult*> gradients) {
  const auto norms = norms_of(in.candidate);
  if (std::ranges::all_of(norms, [&](const Shard& norm) {
        return norm.record->checksum == norms.front().record->checksum;
      }))
    return gradients;
  const double intended = clip_factor(in.reference, in);
  std::map<int, double> effects;
  for (const Shard& norm : norms)
    effects[norm.rank] = clip_factor_of(norm, in.candidate, in) / intended;
  if (std::ranges::all_of(effects, [](const auto& entry) { return entry.second == 1; }))
    return gradients;

  std::erase_if(gradients, [&](const TensorResult* gradient) {
    return gradient->comparison &&
           compare_aligned(in.executor, gradient->pair,
                           divided_by_rank(in.alignment(*gradient), effects))
               .passes();
  });
  return gradients;
}

}  // namespace ttrace
