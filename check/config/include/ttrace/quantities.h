#pragma once

#include <chrono>
#include <string>

#include "ttrace/run.h"

/// Values as people type them, in an option or in ttrace.yaml. Each parser throws `Error`.
namespace ttrace {

using Duration = std::chrono::duration<double>;

inline constexpr Duration kNoLimit = Duration::max();

/// "1e-3" or "0.1%".
[[nodiscard]] double parse_rate(const std::string& text);
/// "90s", "10 min", "1.5h", "1h30m", "1:30:00" or "none". A bare number is refused, since CI
/// services read it as minutes and shells as seconds.
[[nodiscard]] Duration parse_duration(const std::string& text);
/// "A:B" or ":B". A bare number is refused, since it could be a count or one step.
[[nodiscard]] Steps parse_step_range(const std::string& text);
/// One step's number.
[[nodiscard]] int parse_step(const std::string& text);
/// A count of at least 1, or "none" for no limit.
[[nodiscard]] int parse_job_count(const std::string& text);
/// "true", "yes", "on" and their opposites.
[[nodiscard]] bool parse_bool(const std::string& text);

/// As in "1h 30m" or "0.5s".
[[nodiscard]] std::string format_duration(Duration duration);
[[nodiscard]] std::string lower_case(std::string text);

}  // namespace ttrace
