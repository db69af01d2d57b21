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

/// The sum, modulo 2^64, of each block's `checksum` with its number as the seed. No bytes make one
/// empty block. For a part of a tensor, `offset` is where it begins, a multiple of the block size.
[[nodiscard]] std::uint64_t values_checksum(std::span<const std::byte> bytes,
                                            std::int64_t offset = 0);

}  // namespace ttrace
