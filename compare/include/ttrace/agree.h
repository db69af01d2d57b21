#pragma once

#include <functional>
#include <string>

#include "ttrace/team.h"

namespace ttrace {

/// The team of a process that works alone.
[[nodiscard]] Team& no_team();

/// Runs something that may fail on some members only, such as opening a file. If it throws on any,
/// all throw the first one's `Error`, so that none goes on to wait for the others.
/// `work` must not use the team.
void agree(Team& team, const std::function<void()>& work);

/// Throws `Error` unless `seen` is the same on all members. With other files, steps or options
/// they would come to other decisions, and wait for each other for ever.
void expect_same(Team& team, const std::string& seen, const std::string& what);

}  // namespace ttrace
