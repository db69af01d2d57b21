#include "provenance.h"

#include <fmt/format.h>

#include <algorithm>

namespace ttrace {

void check_provenance(const std::optional<Calibration>& calibration,
                      const std::filesystem::path& folder, const Catalog& step) {
  if (!calibration || std::ranges::count(calibration->steps(), step.step()) == 0 ||
      calibration->describes(step.step(), step.digest())) {
    return;
  }
  throw Error(
      fmt::format("{} does not belong to this trace", (folder / calibration->file()).string()),
      {fmt::format("it was measured on another recording of step {}", step.step())},
      "record the reference again with --calibrate, or remove this file to do without");
}

}  // namespace ttrace
