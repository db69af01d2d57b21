#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace ttrace {

/// A tensor's values are hashed in blocks of this many bytes, so that threads and ranks can each
/// check the part that they read, while it is in their cache.
inline constexpr std::int64_t kChecksumBlock = std::int64_t{64} << 10;

/// The 64-bit XXH3 hash.
[[nodiscard]] std::uint64_t checksum(std::span<const std::byte> bytes, std::uint64_t seed = 0);

/// The contribution of the block with this number to `values_checksum`.
[[nodiscard]] std::uint64_t block_checksum(std::span<const std::byte> block, std::int64_t number);

/// The sum of `block_checksum` over a tensor's blocks, modulo 2^64. No bytes make one empty block.
[[nodiscard]] std::uint64_t values_checksum(std::span<const std::byte> bytes);

}  // namespace ttrace
