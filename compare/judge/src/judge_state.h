#pragma once

#include "judge/results.h"

namespace ttrace {

/// What the judges of activations and parameters share while `judge_tensors` runs.
struct JudgeState {
  const Correspondence& runs;
  const JudgeOptions& options;
  Executor& executor;
  TensorResults& results;
  Tolerances& tolerances = results.tolerances;
  Aligner aligner{runs, results.layouts, executor};

  /// Searches for a layout, and remembers it if the tensor then matches.
  [[nodiscard]] std::optional<Comparison> search(const TensorPair& pair, Search mode) {
    auto found = aligner.search(pair, mode);
    if (mode != Search::quick && passes(found))
      results.layouts.add(pair.reference->id, found->layout);
    return found;
  }
};

/// Why a tensor is not held to a tolerance.
struct NotJudged {
  Status status;
  Evidence reason;
};

/// The error among the ranks that computed the same thing. 0 if they agree to the bit.
[[nodiscard]] double replica_gap(JudgeState& state, const TensorPair& pair,
                                 const Comparison& comparison);

/// Fails the first tensors that match the reference, but whose replicas do not match each other.
void judge_replicas(JudgeState& state, const TensorResults* previous);

/// Compares a top-k's choice or a dropout's mask. Each is laid out as its input is, and may differ
/// in a correct run: scores that match can still choose differently where they tie.
[[nodiscard]] std::optional<NotJudged> judge_topk_or_mask(JudgeState& state, TensorResult& result);

}  // namespace ttrace
