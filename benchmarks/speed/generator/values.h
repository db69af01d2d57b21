#pragma once

#include <cstdint>
#include <vector>

#include "ttrace/layout.h"

namespace ttrace::bench {

/// A random BF16 matrix of which any rank can make its own part, and replicas the same bits.
struct RandomMatrix {
  std::uint64_t seed = 0;
  float size = 1;   ///< Elements lie between -size and size.
  float noise = 0;  ///< Each is off by up to this share of itself, before it is rounded.

  /// Appends the elements of one row.
  void append(std::int64_t row, Slice columns, std::vector<std::uint16_t>& out) const;
};

/// One well-mixed number from two.
[[nodiscard]] std::uint64_t mix(std::uint64_t seed, std::uint64_t index);

}  // namespace ttrace::bench
