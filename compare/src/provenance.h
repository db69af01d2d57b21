#pragma once

#include <filesystem>

#include "catalog.h"
#include "ttrace/calibration.h"

namespace ttrace {

/// Throws `Error` if a folder's calibration was measured on other files of the step than these.
void check_provenance(const std::optional<Calibration>& calibration,
                      const std::filesystem::path& folder, const Catalog& step);

}  // namespace ttrace
