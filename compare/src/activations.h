#pragma once

#include "step.h"

namespace ttrace {

/// Judges the tensors of a step's calls, which must come in execution order.
class ActivationJudge {
 public:
  explicit ActivationJudge(Step& step) : step_(step) {}

  void judge(Outcome& outcome, Search mode);

 private:
  void begin_backward();
  [[nodiscard]] const RowMap* inherited_rows(int call) const;
  void judge_first_input(Outcome& outcome, Search mode);
  void allow_for_kinks(Outcome& outcome, Search mode);
  void look_past_fills(Outcome& outcome, Search mode);
  void keep_failed_layout(Outcome& outcome);
  void follow_forward_layout(Outcome& outcome) const;
  void follow_isolation(const Outcome& outcome);

  Step& step_;
  std::map<int, const RowMap*> rows_;  ///< By call.
  /// The layouts of forward tensors that failed, by their values in both runs.
  std::map<std::string, Hypothesis> failed_;
  bool in_backward_ = false;
  double forward_error_ = 0;
  int unsubstituted_ = 0;  ///< How many tensors in a row an isolated run passed on as they were.
  /// The scatter of the mean of the last large tensor, which a scalar after it may be.
  double scalar_floor_ = 0;
};

}  // namespace ttrace
