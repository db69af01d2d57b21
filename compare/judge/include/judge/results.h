#pragma once

#include <deque>

#include "align/aligner.h"
#include "tolerance/tolerances.h"

namespace ttrace {

enum class Status : std::uint8_t {
  matched,
  failed,
  missing,       ///< The candidate has nothing that lines up with it.
  excused,       ///< Not compared, for a reason that allows a match.
  waived,        ///< It differs downstream of a waived finding.
  inconclusive,  ///< Something upstream, such as a top-k tie, keeps it from being judged.
};

/// The result for one tensor of the reference. It does not say whose fault a difference is.
struct TensorResult {
  TensorPair pair;
  Phase phase = Phase::setup;
  Status status = Status::missing;
  bool of_expert = false;
  Evidence reason;  ///< Why it was not compared.
  /// Without its alignment, which is large. `Aligner::align` makes that again.
  std::optional<Comparison> comparison;
  double replica_gap = 0;  ///< The error among the candidate's replicas, if each matched.

  [[nodiscard]] const Tensor& tensor() const { return *pair.reference; }
  [[nodiscard]] const TensorId& id() const { return pair.reference->id; }
  [[nodiscard]] std::size_t index() const { return pair.reference->index; }
  /// These two throw if it was not compared.
  [[nodiscard]] const Statistics& statistics() const { return comparison.value().statistics(); }
  [[nodiscard]] const PairLayout& layout() const { return comparison.value().layout; }

  /// Whether an isolated run is to go on with the reference's values in this tensor's place.
  [[nodiscard]] bool can_be_substituted() const;
  /// Whether it did, on every rank, and with values that no wrong layout had garbled.
  [[nodiscard]] bool was_substituted() const;
};

/// A later stage's decision that a tensor does not count as compared.
struct Exemption {
  std::size_t index = 0;
  Status status = Status::excused;
  Evidence reason;
};

/// All tensors of a step. It points into its `Correspondence`, and can be moved but not copied.
struct TensorResults {
  const RunGraph* reference;
  Tolerances tolerances;  ///< With the allowances of the whole step.
  LayoutMap layouts;
  std::vector<TensorResult> all;  ///< In execution order, as `RunGraph::tensors`.

  const TensorResult* first_other_mask = nullptr;  ///< The first dropout mask that differs.
  const TensorResult* first_tie = nullptr;         ///< The first top-k tie broken differently.
  double tied_share = 0;  ///< The shares of rows with such a tie, added over all top-k ops.
  /// In exact mode: each tensor from which on less precision is left, and that precision.
  std::vector<std::pair<const TensorResult*, DType>> precision_drops;
  /// In exact mode: the first starting value that the two runs have rounded differently.
  const TensorResult* first_rounded_start = nullptr;
  std::map<Allowance, AllowanceUse> allowances_used;
  /// The widest gap that was accepted between replicas of a gradient, in this step or before.
  double gradient_replica_gap = 0;

  /// What the pairs point to.
  std::vector<std::unique_ptr<const ExpertRows>> expert_rows;
  std::deque<Tensor> updates_with_moments;

  [[nodiscard]] const TensorResult* find(const TensorId& id) const;
  /// Null unless the tensor was compared.
  [[nodiscard]] const Statistics* statistics(const TensorId& id) const;
  /// The same for another role of a parameter.
  [[nodiscard]] const Statistics* statistics(TensorId id, Role role) const;

  /// How much of a script's own change to a weight after this step may differ between the runs.
  [[nodiscard]] double share_of_movement() const;

  /// The only change that is made to the results once they are judged.
  void exempt(std::vector<Exemption> exemptions);
};

[[nodiscard]] Phase phase_of(const Tensor& tensor);

/// Whether the block ended before this parameter's gradient had to be reduced over the ranks.
[[nodiscard]] inline bool awaits_reduction(const RunGraph& run, const TensorId& id) {
  return run.info().pending_sync != PendingSync::none && run.find(id, Role::update) == nullptr;
}

struct JudgeOptions {
  bool isolated = false;      ///< The candidate ran in isolation.
  bool all_layouts = false;   ///< Every tensor's layout is needed, downstream of a fault too.
  bool has_diverged = false;  ///< In an earlier step, so that no layout is expected to fit.
};

/// Aligns and measures each tensor, and holds it to its tolerance. This is one loop in execution
/// order, because a tensor's allowances and likely layouts come from those before it.
/// `previous` is the step just before, if that was traced.
[[nodiscard]] TensorResults judge_tensors(const Correspondence& runs, const Tolerances& tolerances,
                                          const TensorResults* previous,
                                          const JudgeOptions& options, Executor& executor);

}  // namespace ttrace
