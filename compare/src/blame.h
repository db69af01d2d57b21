#pragma once

#include "step.h"

namespace ttrace {

struct Blame {
  std::vector<Finding> findings;  ///< Root causes, earliest first.
  std::vector<Finding> waived;
  bool waiver_spreads = false;  ///< A waived finding has changed what later steps start from.
  bool leaked = false;  ///< An isolated run went on with a wrong tensor, which may hide faults.
};

/// Tells a judged step's root causes from what lies downstream of them, and excuses what lies
/// downstream of a waived one.
[[nodiscard]] Blame blame(Step& step, const Step* previous);

}  // namespace ttrace
