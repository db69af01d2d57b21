#pragma once

#include "ttrace/gate_file.h"
#include "ttrace/gate_report.h"
#include "ttrace/launcher.h"

namespace ttrace {

/// Runs the staged check on every candidate, one job at a time, in a new subfolder of the gate's.
/// A job that fails and a limit that is reached are in the report.
[[nodiscard]] GateReport run_gate(const Gate& gate, Launcher& launcher);

/// Runs `work`, and returns the `Error` or the file system's error that it threw, if any.
[[nodiscard]] std::optional<Problem> catch_problem(const std::function<void()>& work);

/// The report of a gate that has one candidate.
[[nodiscard]] Report only_report(const GateReport& gate);

}  // namespace ttrace
