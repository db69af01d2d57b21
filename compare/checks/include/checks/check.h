#pragma once

#include "judge/results.h"

namespace ttrace {

/// When a check runs. A fault spoils all that comes after it, so the first turn with a finding is
/// the last. All checks of that turn still run, in the order of their files' paths.
enum class Turn : std::uint8_t {
  // Preconditions: without them, the two runs say nothing about each other.
  same_data,
  tied_parameters,
  same_weights,
  same_random_draws,
  finite_reference,

  settings,  ///< Of the optimizer, and the dtypes of lasting state. No other fault changes these.
  carried_weights,  ///< From the step before.
  structure,        ///< The model's parameters and modules, and the batch's samples.
  fp8_scales,
  starting_values,  ///< Of the weights, the buffers and the model's inputs.
  padding,
  isolation,  ///< Only for an isolated run, in which each module is judged on its own.
  forward,
  borders,  ///< What leaves the model, and where dropout sits.
  recomputation,
  backward,   ///< The gradients of activations.
  gradients,  ///< Those of parameters.
  reduction_dtype,
  gradient_norm,
  optimizer,  ///< Its state and its updates.
  update_formula,
  final_values,  ///< What the last step leaves behind.

  // The audit of two runs with dropout on takes these turns, and `recomputation`. It compares no
  // tensors, so `CheckInput::results.all` is empty.
  dropout_masks,
  dropout_rates,

  // The invariants of one run, `CheckInput::candidate`. They need no results either.
  number_range,
  starting_replicas,
  distinct_shards,
  distinct_samples,
  fresh_weights,
  activation_replicas,
  zero_gradients,
  gradient_replicas,
  training,
  true_norm,
  own_formula,
  optimizer_replicas,
  derivative,  ///< `CheckInput::reference` is the same run from nudged weights.
};

/// A read-only view of what the earlier stages made of one step.
struct CheckInput {
  const Correspondence& runs;
  const TensorResults& results;
  const Correspondence* previous;  ///< The step just before, if that was compared.
  bool is_first_step;
  bool is_last_step;
  bool isolated;
  Executor& executor;
  const RunGraph* faintly_nudged = nullptr;  ///< For the derivative, if that was recorded.

  const RunGraph& reference = runs.reference;
  const RunGraph& candidate = runs.candidate;
  const Batches& batches = runs.samples.candidate;
  const RunGraph* candidate_before = previous != nullptr ? &previous->candidate : nullptr;
  const Aligner aligner{runs, results.layouts, executor};

  /// Of a tensor that was compared.
  [[nodiscard]] Alignment alignment(const TensorResult& result) const {
    return aligner.align(result.pair, result.layout()).value();
  }
};

/// An empty result is a pass.
struct CheckResult {
  std::vector<Finding> findings;               ///< Faults whose place and cause the check knows.
  std::vector<const TensorResult*> differing;  ///< Tensors for `diagnose` to explain.
  std::optional<Evidence> incomparable;        ///< Why the check cannot tell.
  Remedy remedy = Remedy::none;                ///< For that.
  std::vector<Evidence> notes;
  int audited_masks = 0;
  std::int64_t tested = 0;  ///< For an invariant: on how many tensors or parameters.
  /// For each update that follows its formula: the relative error that would have shown.
  std::map<TensorId, double> formula_bounds;
  /// What `differing` points to, beside the step's own results.
  std::vector<std::unique_ptr<const TensorResult>> own_results;
};

/// Calls every check, and joins their results.
///
/// A check is a file NAME.cpp in one of the folders of checks/src. It defines
///
///     CheckResult check_NAME(const CheckInput& in, Turn turn)
///
/// which passes unless it is its turn. The build finds the file. Under MPI and in the live check,
/// reading values is a collective, so a check must do the same in every process.
[[nodiscard]] CheckResult run_checks(const CheckInput& in, Turn turn);

/// The turn in which a tensor's values are held to the reference's.
[[nodiscard]] Turn turn_of(const TensorResult& result);

/// A finding about a tensor, with no cause yet.
[[nodiscard]] Finding finding_on(const TensorId& id, Phase phase, std::vector<int> ranks);
/// The same, on the ranks whose shards are out of tolerance, or on all if none stands out.
[[nodiscard]] Finding finding_on(const TensorId& id, Phase phase, const Comparison& comparison);
/// The first statistic that is past its tolerance.
[[nodiscard]] Excess excess_of(const Comparison& comparison);

/// The ranks whose shards the first sum adds up.
[[nodiscard]] std::vector<int> summed_ranks(const Alignment& alignment);
/// The kind of the mesh axis whose group the ranks make up. Empty if there is none.
[[nodiscard]] std::string axis_of_group(const RunGraph& run, const std::vector<int>& ranks);

/// The dropout op that a shard is the mask of, if it is one.
[[nodiscard]] std::optional<Operation> dropout_of(const Shard& shard);

}  // namespace ttrace
