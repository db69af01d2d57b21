#pragma once

#include "step.h"

namespace ttrace {

/// In how many places two dropout masks do each.
struct MaskAgreement {
  std::int64_t both_dropped = 0;
  std::int64_t differing = 0;
  std::int64_t seen = 0;
};

[[nodiscard]] MaskAgreement compare_masks(const Shard& a, const Shard& b);

/// The modules whose dropout has another rate than the reference's, whether it shows a mask or is
/// a part of a larger op.
[[nodiscard]] std::vector<Finding> check_rates(const Step& step);

}  // namespace ttrace
