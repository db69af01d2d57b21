#pragma once

#include <memory>
#include <vector>

#include "ttrace/communicator.h"
#include "ttrace/record.h"

namespace ttrace {

/// One rank's step in host memory: what a step's file would hold. The live check compares these.
struct HeldStep {
  Header header;
  std::vector<Call> calls;
  std::vector<Record> records;  ///< Each with its `checksum`, unless it is missing.
  /// For each record, its `bytes()` in row-major order. Equal ones may share them.
  std::vector<std::shared_ptr<const std::byte>> values;
};

/// Gives every rank the root's header, calls and records, but not its values. A collective.
void broadcast_tables(Communicator& communicator, int root, HeldStep& step);

}  // namespace ttrace
