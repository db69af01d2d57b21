#pragma once

#include <functional>

#include "ttrace/team.h"

namespace ttrace {

/// The team of a process that works alone.
[[nodiscard]] Team& no_team();

/// Runs something that may fail on some members only, such as opening a file. If it throws on any,
/// all throw the first one's `Error`, so that none goes on to wait for the others.
/// `work` must not use the team.
void agree(Team& team, const std::function<void()>& work);

}  // namespace ttrace
