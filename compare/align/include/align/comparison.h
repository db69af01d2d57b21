#pragma once

#include <functional>

#include "align/layout_map.h"
#include "measure/measure.h"
#include "pair/expert_rows.h"
#include "ttrace/error_model.h"

namespace ttrace {

/// A tolerance depends on a tensor's size, and on how its norm is spread over its rows.
using ToleranceOf = std::function<Tolerance(const Statistics&)>;

/// The same bound on all three statistics: 0 demands equality, and infinity accepts all.
[[nodiscard]] inline ToleranceOf fixed_tolerance(double bound) {
  return [bound](const Statistics&) { return Tolerance{bound, bound, bound}; };
}

/// Two tensors that should be the same, and how to compare them.
struct TensorPair {
  const Tensor* reference = nullptr;
  const Tensor* candidate = nullptr;
  MeasureOptions options;
  ToleranceOf tolerance;
  const ExpertRows* rows = nullptr;  ///< For the tensors of an expert.
  /// Whether the two may differ in the size of one dim, beyond the paddings that are known.
  bool may_be_padded = false;
  /// Whether a gradient may be each rank's own, because its block ends before the reduction.
  bool may_be_partial = false;
  /// How far the candidate's replicas may be from each other, if less than `tolerance` allows.
  std::optional<double> replica_limit;

  /// Both tensors must be there.
  [[nodiscard]] bool is_sketched() const {
    return reference->is_sketched() || candidate->is_sketched();
  }
};

/// A pair, measured under one layout.
struct Comparison {
  PairLayout layout;
  Alignment alignment;
  std::vector<ReplicaDifference> replicas;  ///< The worst first.
  Tolerance tolerance;                      ///< For that one.

  [[nodiscard]] const Statistics& statistics() const { return replicas.front().statistics; }
  [[nodiscard]] bool passes() const { return tolerance.excess(statistics()) <= 1; }
};

[[nodiscard]] inline bool passes(const std::optional<Comparison>& comparison) {
  return comparison && comparison->passes();
}

[[nodiscard]] Comparison compare_aligned(Executor& executor, const TensorPair& pair,
                                         Alignment alignment, PairLayout layout = {});

/// The candidate's replicas against its first one. Nothing if they are all equal to the bit.
[[nodiscard]] std::optional<Comparison> compare_replicas(Executor& executor, const TensorPair& pair,
                                                         const Alignment& alignment);

/// Whether the candidate's replicas differ from each other by more than the pair allows.
[[nodiscard]] bool replicas_differ(Executor& executor, const TensorPair& pair,
                                   const Alignment& alignment);

/// Two records of one run's parameter, which are to be equal but for a change of dtype. Nothing if
/// either is null or has no values.
[[nodiscard]] std::optional<Comparison> compare_exactly(Executor& executor, const Tensor* earlier,
                                                        const Tensor* later,
                                                        const InferredLayout& layout);

/// A run's weight as this step used it, against what its optimizer left in the step before.
/// Nothing if that is not on record.
[[nodiscard]] std::optional<Comparison> compare_with_last_step(Executor& executor,
                                                               const RunGraph& before,
                                                               const RunGraph& now, TensorId id,
                                                               const InferredLayout& layout);

}  // namespace ttrace
