#pragma once

#include "ttrace/input_file.h"
#include "ttrace/record_view.h"

namespace ttrace {

struct StepTables {
  Header header;
  std::vector<Call> calls;
  std::uint64_t digest = 0;
  std::vector<RecordView> records;
};

/// Reads all of a step's file but the tensors' values, and checks it: each byte against a checksum,
/// each field against the limits. Throws `Error`.
[[nodiscard]] StepTables read_step(const InputFile& file, RecordPool& pool);

}  // namespace ttrace
