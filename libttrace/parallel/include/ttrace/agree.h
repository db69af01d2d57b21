#pragma once

#include <functional>
#include <string>

#include "ttrace/communicator.h"

namespace ttrace {

/// The communicator of a process that works alone.
[[nodiscard]] Communicator& single_process();

/// Runs something that may fail on some members only, such as opening a file. If it throws on any,
/// all throw the first one's `Error`, so that none goes on to wait for the others.
/// `work` must not use the communicator.
void agree(Communicator& communicator, const std::function<void()>& work);

/// Throws `Error` unless `seen` is the same on all members. With other files, steps or options
/// they would come to other decisions, and wait for each other for ever.
void expect_same(Communicator& communicator, const std::string& seen, const std::string& what);

}  // namespace ttrace
