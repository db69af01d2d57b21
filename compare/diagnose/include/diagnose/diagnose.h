#pragma once

#include "checks/check.h"

namespace ttrace {

struct Diagnosis {
  std::vector<Finding> findings;  ///< Root causes, earliest first.
  /// Whether later turns would only show the effects of this one, even if it has no finding.
  bool is_last = false;
  bool leaked = false;  ///< An isolated run went on with a wrong tensor, which may hide faults.
};

/// Tells the root causes among a turn's differing tensors from what lies downstream of them, and
/// names the module and the cause of each. The checks' own findings are among the result.
[[nodiscard]] Diagnosis diagnose(const CheckInput& in, Turn turn, const CheckResult& checked);

/// One finding for each cause. It names the first tensor, and counts the others.
[[nodiscard]] std::vector<Finding> merge_alike(std::vector<Finding> findings);

/// Names the first op of each blamed module that diverges, if both runs recorded its ops. Findings
/// that come from one line become one. `reference` is the reference's step, or that
/// of another run of its command.
[[nodiscard]] std::vector<Finding> with_operations(const CheckInput& in,
                                                   std::span<const TraceFile> reference,
                                                   std::vector<Finding> findings);

/// Gives the first findings a map of where in their tensor the error lies.
[[nodiscard]] std::vector<Finding> with_heat_maps(const CheckInput& in,
                                                  std::vector<Finding> findings);

}  // namespace ttrace
