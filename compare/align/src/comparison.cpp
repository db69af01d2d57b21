#include "align/comparison.h"

#include <algorithm>
#include <cmath>

namespace ttrace {

Comparison compare_aligned(Executor& executor, const TensorPair& pair, Alignment alignment,
                           PairLayout layout) {
  auto replicas = measure(executor, alignment, pair.options);
  const auto excess = [&](const ReplicaDifference& replica) {
    return pair.tolerance(replica.statistics).excess(replica.statistics);
  };
  std::iter_swap(replicas.begin(), std::ranges::max_element(replicas, {}, excess));
  const Tolerance tolerance = pair.tolerance(replicas.front().statistics);
  return {std::move(layout), std::move(alignment), std::move(replicas), tolerance};
}

std::optional<Comparison> compare_replicas(Executor& executor, const TensorPair& pair,
                                           const Alignment& alignment) {
  if (most_replicas(alignment.candidate) < 2) return std::nullopt;
  Alignment own{alignment.candidate, alignment.candidate};
  for (std::size_t i = 0; i < own.candidate.size(); ++i) {
    if (own.candidate[i].replica_count() > 1)
      own.links.push_back({i, i, {common_box(own.candidate[i].shape, own.candidate[i].shape)}});
  }
  TensorPair replicas{pair.candidate,
                      pair.candidate,
                      {.rows_are_dim0 = pair.options.rows_are_dim0},
                      pair.tolerance};
  if (const auto limit = pair.replica_limit) {
    replicas.options.floor = pair.options.floor / pair.options.scale;
    replicas.options.element_floor = pair.options.element_floor / pair.options.scale;
    replicas.tolerance = [limit](const Statistics&) {
      return Tolerance{*limit, INFINITY, INFINITY};
    };
  }
  return compare_aligned(executor, replicas, std::move(own));
}

bool replicas_differ(Executor& executor, const TensorPair& pair, const Alignment& alignment) {
  const auto replicas = compare_replicas(executor, pair, alignment);
  return replicas && !replicas->passes();
}

std::optional<Comparison> compare_with_last_step(Executor& executor, const RunGraph& before,
                                                 const RunGraph& now, TensorId id,
                                                 const InferredLayout& layout) {
  const Tensor* used = now.find(id);
  id.step = before.step();
  const Tensor* left = before.find(id, Role::master);
  return compare_exactly(executor, left != nullptr ? left : before.find(id), used, layout);
}

std::optional<Comparison> compare_exactly(Executor& executor, const Tensor* earlier,
                                          const Tensor* later, const InferredLayout& layout) {
  if (later == nullptr || earlier == nullptr || !later->missing().empty() ||
      !earlier->missing().empty())
    return std::nullopt;
  auto from = assemble(earlier->shards, layout);
  auto to = assemble(later->shards, layout);
  if (!from || !to || from->shape != to->shape) return std::nullopt;
  // After a leak, one twin may be the other rounded, or keep its values if rounding hides a change.
  const DType leaked = coarser(earlier->rounded_to(), later->rounded_to());
  const bool are_twins = earlier->dtype() == DType::f64 && later->dtype() == DType::f64;
  TensorPair pair{earlier,
                  later,
                  {.rows_are_dim0 = true, .round_reference = earlier->dtype() != later->dtype()},
                  fixed_tolerance(are_twins && leaked != DType::f64 ? epsilon(leaked) / 2 : 0)};
  // A sketch cannot be rounded afterwards.
  if ((earlier->is_sketched() || later->is_sketched()) &&
      (are_twins ? leaked != DType::f64 : earlier->compared_in() != later->compared_in())) {
    pair.tolerance = [step = epsilon(coarser(earlier->compared_in(), later->compared_in()))](
                         const Statistics&) { return Tolerance{step, INFINITY, INFINITY}; };
  }
  return compare_aligned(executor, pair, Alignment::of(std::move(*from), std::move(*to)));
}

}  // namespace ttrace
