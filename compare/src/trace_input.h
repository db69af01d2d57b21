#pragma once

#include "graph/run_graph.h"
#include "ttrace/calibration.h"
#include "ttrace/trace.h"

/// Opens traces for a comparison. Each function throws `Error` for input that it refuses.
namespace ttrace {

/// There must be some. `name` is what a message calls the trace.
[[nodiscard]] std::vector<int> steps_among(const Trace& trace, const std::optional<Steps>& wanted,
                                           const std::string& name);
/// The same for a reference. `requested` is what its job was to record, and
/// none may be missing before its last.
[[nodiscard]] std::vector<int> chosen_steps(const Trace& reference,
                                            const std::optional<Steps>& requested,
                                            const std::optional<Steps>& wanted);

/// Opens a step in all processes, and makes sure that they all see the same one.
[[nodiscard]] std::vector<TraceFile> open_together(const Trace& trace, int step,
                                                   Communicator& communicator);

/// All ranks must capture the same: a replica that one left out would look like none at all.
void expect_one_selection(const RunGraph& run);

/// A folder's calibration must have been measured on these very files of the step.
void expect_own_calibration(const std::optional<Calibration>& calibration,
                            const std::filesystem::path& folder, const RunGraph& run);

}  // namespace ttrace
