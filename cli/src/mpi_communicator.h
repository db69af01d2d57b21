#pragma once

#include <memory>
#include <optional>

#include "ttrace/communicator.h"

namespace ttrace {

/// The ranks that `mpirun` started with this command, or null if it did not start several.
/// `wanted` overrides that guess. Destroying the communicator waits for all its members. Throws
/// `Error`.
[[nodiscard]] std::unique_ptr<Communicator> join_mpi_communicator(std::optional<bool> wanted);

}  // namespace ttrace
