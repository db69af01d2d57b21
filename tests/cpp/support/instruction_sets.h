#pragma once

#include <gtest/gtest.h>
#include <hwy/targets.h>

#include <set>

namespace ttrace::test {

/// Runs a test with the kernel for one instruction set.
class OnInstructionSet : public testing::TestWithParam<std::int64_t> {
 protected:
  void SetUp() override { hwy::SetSupportedTargetsForTest(GetParam()); }
  void TearDown() override { hwy::SetSupportedTargetsForTest(0); }
};

/// Those that the kernel is built for and that this processor has.
inline auto instruction_sets() {
  std::set<std::int64_t> sets = {HWY_STATIC_TARGET};
  for (const std::int64_t set : {HWY_AVX2, HWY_AVX3, HWY_NEON}) {
    if ((hwy::SupportedTargets() & set) != 0) sets.insert(set);
  }
  return testing::ValuesIn(sets);
}

inline std::string instruction_set_name(const testing::TestParamInfo<std::int64_t>& info) {
  return hwy::TargetName(info.param);
}

}  // namespace ttrace::test
