#pragma once

#include "step.h"

namespace ttrace {

/// Judges what belongs to a step's parameters and buffers, which must come in the catalog's order.
class ParameterJudge {
 public:
  ParameterJudge(Step& step, const Step* previous) : step_(step), previous_(previous) {}

  void judge(Outcome& outcome);

 private:
  void fit(Outcome& outcome);
  void judge_weight(Outcome& outcome);
  void judge_gradient(Outcome& outcome);
  void judge_norm(Outcome& outcome);
  void judge_state(Outcome& outcome);
  void judge_update(Outcome& outcome);
  /// Leaves out the elements whose `guide` differs. `whole` is of the update with all of them.
  void guide_update(Question& question, const TensorId& guide, const Statistics& whole);
  void judge_master(Outcome& outcome);
  [[nodiscard]] std::optional<double> drift_allowed(const Outcome& outcome) const;
  [[nodiscard]] double share_of_movement(const TensorId& id) const;
  [[nodiscard]] double cancellation(const TensorId& id) const;
  [[nodiscard]] const Tensor* with_guides(const Tensor& update,
                                          const std::array<const Tensor*, 2>& guides);

  Step& step_;
  const Step* previous_;
  /// By module: the size of one element of a gradient that does not cancel.
  std::map<std::string, double> element_sizes_;
  std::map<std::string, double> update_differences_;
  mutable std::optional<double> share_of_updates_;  ///< Takes a walk over the step before.
  Sums gradients_;                                  ///< Over all parameters so far.
  std::int64_t gradient_elements_ = 0;
};

/// How a run's weight, as used, differs from what its optimizer left after the step before.
/// Nothing if that is not on record.
[[nodiscard]] std::optional<Fit> carried_over(const Catalog& before, const Catalog& now,
                                              TensorId id, const Guess& guess);

/// The norm of all of a tensor, or of what lies beyond the given shape.
[[nodiscard]] double norm_of(const Tensor& tensor, const Guess& guess,
                             const Shape* beyond = nullptr);

}  // namespace ttrace
