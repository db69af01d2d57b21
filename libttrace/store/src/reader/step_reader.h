#pragma once

#include <functional>

#include "ttrace/input_file.h"
#include "ttrace/record.h"

namespace ttrace {

struct StepTables {
  Header header;
  std::vector<Call> calls;
  std::uint64_t digest = 0;
};

/// Gets each record in turn, with the number of all. The record is valid only during the call.
using RecordVisitor = std::function<void(const Record&, std::size_t count)>;

/// Reads all of a step's file but the tensors' values, and checks it: each byte against a checksum,
/// each field against the limits. Throws `Error`.
[[nodiscard]] StepTables read_step(const InputFile& file, const RecordVisitor& visit);

}  // namespace ttrace
