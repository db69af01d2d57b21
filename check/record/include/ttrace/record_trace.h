#pragma once

#include "ttrace/recorder.h"

/// Recording one trace, outside a check. Both functions throw `Error`.
namespace ttrace {

/// What is to follow a first, plain run.
struct RecordOptions {
  Substitution substitution = Substitution::none;
  std::filesystem::path reference;  ///< The trace that the substitutes come from.
  bool calibrate = false;
  bool calibrate_isolation = false;
};

/// Does the work of `ttrace record`.
void record_trace(Recording recording, const RecordOptions& options, Launcher& launcher);

/// Does the work of `ttrace.calibrate`, whose launcher reruns the steps inside a running job.
/// An earlier trace in the folder is replaced only once the new one is whole and calibrated.
void record_in_process(Recording recording, std::optional<DType> candidate_dtype,
                       Launcher& launcher);

}  // namespace ttrace
