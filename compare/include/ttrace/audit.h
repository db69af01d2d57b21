#pragma once

#include "ttrace/compare.h"

namespace ttrace {

/// The subfolder of an exact trace that holds the same run from nudged weights.
inline constexpr std::string_view kNudgedFolder = "nudged";
/// That of a run which tells round-off from a small wrong derivative.
inline constexpr std::string_view kFaintFolder = "nudged-faintly";

/// Tests the invariants of one run. It takes the rules, the steps and the threads of `options`.
/// `nudged` stands in for both subfolders. Bad input gives the verdict `incomparable`.
[[nodiscard]] Report audit(const std::filesystem::path& trace, const CompareOptions& options = {},
                           const std::filesystem::path& nudged = {});

}  // namespace ttrace
