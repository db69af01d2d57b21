#pragma once

#include "judge_state.h"

namespace ttrace {

/// Compares the tensors of a step's calls, which must come in execution order.
class ActivationJudge {
 public:
  explicit ActivationJudge(JudgeState& state) : state_(state), reference_(state.runs.reference) {}

  [[nodiscard]] std::optional<NotJudged> judge(TensorResult& result, Search mode);
  /// Comes before the first gradient. Further calls do nothing.
  void begin_backward();

 private:
  [[nodiscard]] bool may_have_flipped(int call) const;
  [[nodiscard]] bool has_routed_padding(const TensorResult& result) const;
  [[nodiscard]] double find_gradient_factor(int output_slices) const;
  [[nodiscard]] const ExpertRows* inherited_rows(int call) const;
  void judge_first_input(TensorResult& result, Search mode);
  void allow_for_kinks(TensorResult& result, Search mode);
  void look_past_fills(TensorResult& result, Search mode);
  void keep_failed_layout(TensorResult& result);
  void follow_forward_layout(TensorResult& result) const;
  void follow_isolation(const TensorResult& result);

  JudgeState& state_;
  const RunGraph& reference_;
  std::map<int, const ExpertRows*> rows_;  ///< By call.
  /// The layouts of forward tensors that failed, by their values in both runs.
  std::map<std::string, PairLayout> failed_;
  /// From the first gradient on: the candidate's are this many times the reference's.
  std::optional<double> gradient_factor_;
  bool padding_differs_ = false;  ///< A tensor has matched only without its padded positions.
  int unsubstituted_ = 0;  ///< How many tensors in a row an isolated run passed on as they were.
  /// The standard error of the last large tensor's mean. A scalar after it may be that mean.
  double scalar_floor_ = 0;
};

}  // namespace ttrace
