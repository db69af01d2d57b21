#pragma once

#include <algorithm>

#include "graph/shard.h"

namespace ttrace {

/// Counts over two dropout masks, or their sketches' samples, without the elements whose input was
/// 0.
struct MaskAgreement {
  std::int64_t both_dropped = 0;
  std::int64_t differing = 0;
  std::int64_t seen = 0;
};

[[nodiscard]] inline MaskAgreement compare_masks(const Shard& a, const Shard& b) {
  MaskAgreement found;
  const Values first = a.values();
  const Values second = b.values();
  const auto count = a.record->keeps_same_elements(*b.record) ? a.record->kept_elements() : 0;
  for (std::int64_t i = 0; i < count; ++i) {
    const auto ours = static_cast<std::int8_t>(first.data[i]);
    const auto theirs = static_cast<std::int8_t>(second.data[i]);
    found.both_dropped += ours < 0 && theirs < 0 ? 1 : 0;
    found.differing += ours * theirs < 0 ? 1 : 0;
    found.seen += ours * theirs != 0 ? 1 : 0;
  }
  return found;
}

}  // namespace ttrace
