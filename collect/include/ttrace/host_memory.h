#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace ttrace {

/// Uninitialized memory. A large piece lies on huge pages where the system grants them, which
/// spares most of its page faults, and goes back to the system when freed. Throws `bad_alloc`.
[[nodiscard]] std::shared_ptr<std::byte> allocate_host(std::int64_t bytes);

}  // namespace ttrace
