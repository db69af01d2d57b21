#pragma once

#include "judge/results.h"

namespace ttrace {

/// The graph and pair stages. `held` has the candidate's values in a live check.
[[nodiscard]] inline Correspondence pair_files(std::vector<TraceFile> reference,
                                               std::vector<TraceFile> candidate, const Rules& rules,
                                               HeldValues* held = nullptr) {
  RunGraph ours(std::move(reference));
  RunGraph theirs(std::move(candidate), &ours, rules, held);
  return pair_runs(std::move(ours), std::move(theirs), rules);
}

/// `jitter` is set if the candidate is the reference itself, with that dtype's noise.
[[nodiscard]] inline Tolerances tolerances_for(const Correspondence& runs, const NoiseModel& model,
                                               std::optional<DType> jitter = {}) {
  Allowances allowances(runs);
  if (jitter) allowances.add_jitter(*jitter);
  return {runs.reference, runs.samples.reference, model, allowances};
}

/// Keeps a step's results together with the runs that they point into, so it cannot be moved.
struct JudgedRuns {
  JudgedRuns(Correspondence paired, const NoiseModel& model, const JudgedRuns* previous,
             const JudgeOptions& options, Executor& executor, std::optional<DType> jitter = {})
      : runs(std::move(paired)),
        results(judge_tensors(runs, tolerances_for(runs, model, jitter),
                              previous != nullptr ? &previous->results : nullptr, options,
                              executor)) {}

  const Correspondence runs;
  TensorResults results;
};

}  // namespace ttrace
