#pragma once

#include <filesystem>
#include <optional>
#include <string_view>

#include "ttrace/error.h"
#include "ttrace/run.h"

namespace ttrace {

class Trace;

/// The blocks that a trace's job was to record, which one that was killed between two steps has
/// not. Nothing if the trace does not say. Throws `Error`.
[[nodiscard]] std::optional<Steps> asked_steps(const Trace& trace);

/// A new name for the file by which a rank marks a trace as incomplete. A job that outlives its
/// tracing failures writes it ahead of its first step, because a full disk would not take it later.
[[nodiscard]] std::filesystem::path new_incomplete_mark(const std::filesystem::path& folder,
                                                        int rank);
[[nodiscard]] bool is_incomplete_mark(std::string_view name);

/// Why the trace must not pass, if it is marked.
[[nodiscard]] std::optional<Problem> marked_incomplete(const std::filesystem::path& folder);

}  // namespace ttrace
