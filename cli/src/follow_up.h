#pragma once

#include "record.h"

/// The altered runs that follow a recording.
namespace ttrace {

/// Records the command as it goes on with the reference's choices or activations, and compares.
/// `earlier` is a trace of the same command, which shows how to shard them; it may be the
/// recording's own folder. A fault hides layouts behind it, so this can take a few runs.
[[nodiscard]] Report record_with_substitutes(Recording recording,
                                             const std::filesystem::path& reference,
                                             std::filesystem::path earlier, Substitution what,
                                             const CompareOptions& options);

/// Runs a recorded command again with jitter, and stores the calibration in its folder.
/// `other` is the format of the run that it will be compared with, if that is known.
void calibrate_recording(const Recording& recording, std::optional<DType> other,
                         Calibration::Mode mode);

}  // namespace ttrace
