#pragma once

#include <c10/core/Device.h>
#include <c10/util/intrusive_ptr.h>

#include <chrono>
#include <memory>

#include "ttrace/communicator.h"

namespace c10d {
class ProcessGroup;
}

namespace ttrace {

/// The ranks of a process group that nothing else uses meanwhile. All values pass through `device`,
/// which the group's backend must serve. No call waits longer than `timeout` for the other ranks.
[[nodiscard]] std::unique_ptr<Communicator> group_communicator(
    const c10::intrusive_ptr<c10d::ProcessGroup>& group, c10::Device device,
    std::chrono::milliseconds timeout);

}  // namespace ttrace
