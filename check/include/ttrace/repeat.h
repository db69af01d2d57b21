#pragma once

#include <filesystem>
#include <functional>
#include <optional>

#include "ttrace/run.h"

namespace ttrace {

/// Runs the job's steps from their first state, as the folder's `run.json` asks, and returns once
/// every rank has finished its files.
using Repeat = std::function<void(const std::filesystem::path& folder)>;

/// Records a reference into `folder` and calibrates it, for a job that can repeat itself without
/// being launched again. `other` is the format of the runs that it will be compared with.
///
/// Throws `Error`, or what `repeat` throws. An earlier trace in the folder is replaced only if
/// `overwrite` is set, and only by a whole one.
void record_calibrated(const std::filesystem::path& folder, const Run& run,
                       std::optional<DType> other, bool overwrite, const Repeat& repeat);

}  // namespace ttrace
