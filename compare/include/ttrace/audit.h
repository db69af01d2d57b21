#pragma once

#include "ttrace/compare.h"

namespace ttrace {

/// The subfolder of an exact trace that holds the same run from nudged weights.
inline constexpr std::string_view kNudgedFolder = "nudged";

/// Tests the invariants of one run. It takes the rules, the steps and the threads of `options`.
/// `nudged` stands in for that subfolder. Bad input gives the verdict `incomparable`.
[[nodiscard]] Report audit(const std::filesystem::path& trace, const CompareOptions& options = {},
                           std::filesystem::path nudged = {});

}  // namespace ttrace
