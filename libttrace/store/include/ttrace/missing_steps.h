#pragma once

#include <filesystem>
#include <optional>
#include <string_view>

#include "ttrace/error.h"
#include "ttrace/run.h"

namespace ttrace {

class Trace;

/// The requested steps, if the trace says. A killed job may have recorded fewer. Throws `Error`.
[[nodiscard]] std::optional<Steps> requested_steps(const Trace& trace);

/// A new path for the file that marks a trace as incomplete under `on_error="continue"`. A rank
/// writes it before its first step, because it could not once the disk is full.
[[nodiscard]] std::filesystem::path new_incomplete_marker(const std::filesystem::path& folder,
                                                          int rank);
[[nodiscard]] bool is_incomplete_marker(std::string_view name);

/// Why the trace must not pass, if it has such a file.
[[nodiscard]] std::optional<Problem> incomplete_marker_problem(const std::filesystem::path& folder);

}  // namespace ttrace
