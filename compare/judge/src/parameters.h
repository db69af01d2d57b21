#pragma once

#include "judge_state.h"

namespace ttrace {

/// Compares the tensors of a step's parameters and buffers, which must come in execution order.
class ParameterJudge {
 public:
  ParameterJudge(JudgeState& state, const TensorResults* previous)
      : state_(state), reference_(state.runs.reference), previous_(previous) {}

  [[nodiscard]] std::optional<NotJudged> judge(TensorResult& result);

 private:
  void compare(TensorResult& result, ToleranceOf tolerance);
  void allow_for_padding(TensorResult& result);
  void judge_weight(TensorResult& result);
  [[nodiscard]] std::optional<double> drift_allowed(TensorId id);
  [[nodiscard]] double share_of_movement(const TensorId& id);
  void judge_gradient(TensorResult& result);
  void judge_norm(TensorResult& result);
  [[nodiscard]] bool follows_round_off(const TensorId& id) const;
  void judge_master(TensorResult& result);
  [[nodiscard]] double gradient_scale() const;

  // In updates.cpp.
  [[nodiscard]] std::optional<NotJudged> judge_update(TensorResult& result);
  [[nodiscard]] TensorPair where_moments_agree(TensorPair pair, const TensorId& first,
                                               const Statistics& whole);

  JudgeState& state_;
  const RunGraph& reference_;
  const TensorResults* previous_;
  /// By module: the size of one element of a gradient that does not cancel.
  std::map<std::string, double> element_sizes_;
  std::map<std::string, double> update_differences_;  ///< By parameter.
  std::optional<double> share_of_movement_;           ///< Cached: it reads all of the step before.
  Sums gradients_;                                    ///< Over all parameters so far.
  std::int64_t gradient_elements_ = 0;
};

}  // namespace ttrace
