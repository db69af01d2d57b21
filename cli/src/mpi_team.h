#pragma once

#include <memory>
#include <optional>

#include "ttrace/team.h"

namespace ttrace {

/// The ranks that `mpirun` started with this command, or null if it did not start several.
/// `wanted` overrides that guess. Destroying the team waits for all its members. Throws `Error`.
[[nodiscard]] std::unique_ptr<Team> join_mpi_team(std::optional<bool> wanted);

}  // namespace ttrace
