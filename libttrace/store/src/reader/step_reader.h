#pragma once

#include "ttrace/input_file.h"
#include "ttrace/trace_file.h"

namespace ttrace {

/// Reads all of a step's file but the tensors' values, and checks it: each byte against a checksum,
/// each field against the limits. Throws `Error`.
[[nodiscard]] StepTables read_step(const InputFile& file, RecordPool& pool);

}  // namespace ttrace
