#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "ttrace/error.h"
#include "ttrace/evidence.h"

namespace ttrace {

/// What a check of one trace, on its own, found.
struct Verification {
  std::vector<int> steps;  ///< Those that are whole.
  int ranks = 0;
  int files = 0;
  std::uintmax_t bytes = 0;
  bool calibrated = false;
  std::vector<Evidence> notes;
  std::vector<Problem> problems;  ///< Empty if the trace is whole.
};

/// Reads every file of a trace to its end, and checks that together they are all of one run.
/// It goes on after a damaged file, so as to name them all.
[[nodiscard]] Verification verify_trace(const std::filesystem::path& folder);

}  // namespace ttrace
