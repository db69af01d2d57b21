#pragma once

#include "ttrace/entry.h"
#include "ttrace/input_file.h"

namespace ttrace {

struct StepTables {
  Header header;
  std::vector<Call> calls;
  std::uint64_t digest = 0;
  std::vector<Entry> records;
};

/// Reads all of a step's file but the tensors' values, and checks it: each byte against a checksum,
/// each field against the limits. Throws `Error`.
[[nodiscard]] StepTables read_step(const InputFile& file, EntryPool& pool);

}  // namespace ttrace
