#pragma once

#include <functional>
#include <string>

#include "ttrace/communicator.h"

namespace ttrace {

/// The communicator of a process that works alone.
[[nodiscard]] Communicator& single_process();

/// Runs something that may fail on some ranks only, such as opening a file. If it throws on any,
/// all throw the first one's `Error`, so that none goes on to wait for the others.
/// `work` must not use the communicator.
void agree(Communicator& communicator, const std::function<void()>& work);

/// Throws `Error` unless `seen` is the same on all ranks. Ranks with different files, steps or
/// options would issue different collectives, and deadlock.
void expect_same(Communicator& communicator, const std::string& seen, const std::string& what);

}  // namespace ttrace
