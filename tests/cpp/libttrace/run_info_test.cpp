#include "ttrace/run_info.h"

#include <gtest/gtest.h>

namespace ttrace::test {
namespace {

using Facts = std::map<std::string, std::string>;

RunInfo info_of(const std::vector<Facts>& ranks) {
  const auto pool = std::make_shared<RecordPool>();
  std::vector<TraceFile> files;
  for (const Facts& facts : ranks) {
    const Header header{"run", 0,    static_cast<int>(files.size()), static_cast<int>(ranks.size()),
                        {},    facts};
    files.emplace_back(header, std::vector<Call>(), std::span<const Record>(), pool);
  }
  return RunInfo(files);
}

TEST(RunInfo, WithoutStoredRolesTheNamesDecide) {
  const RunInfo info = info_of({Facts{}});
  EXPECT_TRUE(info.is_expert("mlp.experts.3.fc1"));
  EXPECT_FALSE(info.is_expert("mlp.router"));
  EXPECT_EQ(info.role_of(NameOf::axis, "ddp"), NameRole::data);
  EXPECT_EQ(info.role_of(NameOf::weight, "in_proj_bias"), NameRole::bias);
  EXPECT_EQ(info.state_keys(NameRole::second_moment), std::vector<std::string>{"exp_avg_sq"});
  EXPECT_EQ(info.batch_axis, "dp");
}

TEST(RunInfo, StoredRolesReplaceTheNames) {
  const RunInfo info = info_of({{{"roles", "1"}, {"role:module:moe.ffn", "expert"}},
                                {{"roles", "1"}, {"role:state:m", "first_moment"}}});
  EXPECT_TRUE(info.is_expert("moe.ffn.3.fc1"));
  EXPECT_FALSE(info.is_expert("moe.ffn_norm"));
  EXPECT_FALSE(info.is_expert("mlp.experts"));
  EXPECT_EQ(info.role_of(NameOf::axis, "dp"), NameRole::none);
  EXPECT_EQ(info.state_keys(NameRole::first_moment), std::vector<std::string>{"m"});
  EXPECT_EQ(info.batch_axis, "");
}

TEST(RunInfo, ARoleOfALaterReleaseIsIgnored) {
  const RunInfo info = info_of({{{"roles", "1"}, {"role:axis:x", "new"}, {"role:new:x", "data"}}});
  EXPECT_EQ(info.role_of(NameOf::axis, "x"), NameRole::none);
}

TEST(RunInfo, TheFirstRankCountsAndAPatternMatchesOnAny) {
  const RunInfo info = info_of({{{"loss_scale", "8"}, {"include:a", "0"}, {"include:b", "0"}},
                                {{"loss_scale", "4"}, {"include:a", "2"}, {"include:b", "0"}}});
  EXPECT_EQ(info.loss_scale, 8);
  EXPECT_EQ(info.backward_scale, 8);
  EXPECT_TRUE(info.patterns.at({"include", "a"}));
  EXPECT_FALSE(info.patterns.at({"include", "b"}));
}

}  // namespace
}  // namespace ttrace::test
