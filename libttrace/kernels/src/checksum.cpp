#include "ttrace/checksum.h"

#ifdef TTRACE_XXHASH_DISPATCHES
#include <xxh_x86dispatch.h>  // It redirects the usual names.
#else
#include <xxhash.h>
#endif

#include <algorithm>

namespace ttrace {

std::uint64_t checksum(std::span<const std::byte> bytes, std::uint64_t seed) {
  return XXH3_64bits_withSeed(bytes.data(), bytes.size(), seed);
}

std::uint64_t values_checksum(std::span<const std::byte> bytes, std::int64_t offset) {
  std::uint64_t sum = 0;
  auto number = static_cast<std::uint64_t>(offset / kChecksumBlock);
  do {
    const auto size = std::min<std::size_t>(bytes.size(), kChecksumBlock);
    sum += checksum(bytes.first(size), number++);
    bytes = bytes.subspan(size);
  } while (!bytes.empty());
  return sum;
}

}  // namespace ttrace
