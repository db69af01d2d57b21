#pragma once

#include "graph/shard.h"
#include "ttrace/run_info.h"

namespace ttrace {

enum class FormulaKind : std::uint8_t { adamw, adam, sgd };

[[nodiscard]] inline std::string_view to_string(FormulaKind kind) {
  return std::array{"AdamW", "Adam", "SGD"}.at(static_cast<std::size_t>(kind));
}

/// The formulas that an optimizer with these settings may follow.
[[nodiscard]] std::vector<FormulaKind> possible_formulas(const OptimizerSettings& settings);

/// One rank's records of one step of one parameter, all of the same elements. Any but the first two
/// may be null.
struct StepShards {
  const Shard* update = nullptr;
  const Shard* master = nullptr;
  const Shard* gradient = nullptr;
  std::array<const Shard*, 2> moments = {};  ///< For SGD, the first is the momentum.
  std::array<const Shard*, 2> earlier_moments = {};
  bool is_first_update = false;  ///< The moments began at zero.
  double gradient_factor = 1;    ///< By which the step itself unscales and clips.
};

/// How some elements of a step fit a formula.
struct FormulaFit {
  /// How many are further off than rounding explains: of the two moments, and of the update.
  std::array<double, 3> misfits = {};
  double count = 0;
  /// The smallest relative error of the update that would show in one of them.
  double bound = INFINITY;
};

/// Whether the shards have all that the formula needs.
[[nodiscard]] bool can_follow(FormulaKind kind, const OptimizerSettings& settings,
                              const StepShards& shards);

/// Evaluates the formula in double precision on a range of the stored elements. Thread-safe.
[[nodiscard]] FormulaFit fit_formula(FormulaKind kind, const OptimizerSettings& settings,
                                     const StepShards& shards, Slice range);

}  // namespace ttrace
