#include "ttrace/plan.h"

#include <gtest/gtest.h>

#include "checks.h"
#include "number_oracle.h"
#include "scratch_folder.h"
#include "sharding_oracle.h"

namespace ttrace::test {
namespace {

class PlanTest : public testing::Test {
 protected:
  void add(const std::string& name, const Dense& weight, DType dtype = DType::f32,
           const std::optional<Split>& rule = {}) {
    writer.add_weight(name, dtype, weight.shape, encode(dtype, weight.numbers).bytes.data(), rule);
  }

  Plan finish(const std::vector<Rename>& renames = {}) {
    writer.commit(renames);
    return Plan(folder.path() / "plan.h5");
  }

  ScratchFolder folder;
  Plan::Writer writer{folder.path() / "plan.h5"};
  Random random{1};
};

TEST_F(PlanTest, GivesEachRankItsShardOfARandomlyShardedWeight) {
  using enum Split::Kind;
  const std::vector dtypes = {DType::f64, DType::f32, DType::bf16, DType::e5m2};
  std::vector<std::tuple<std::string, DType, std::vector<Held>>> weights;
  for (int i = 0; i < 100; ++i) {
    const Sharding sharding = random_sharding(random, {{replicated, sliced, sliced, zigzag}});
    const Dense whole = random_dense(random, sharding.whole);
    const std::string name = std::to_string(i) + ": " + describe(sharding);
    const DType dtype = random.pick(dtypes);
    add(name, whole, dtype);
    weights.emplace_back(name, dtype, shard(whole, sharding.mesh));
  }
  const Plan plan = finish();
  for (const auto& [name, dtype, ranks] : weights) {
    for (const auto& [layout, tensor] : ranks) {
      const Plan::Part part = plan.weight(name, layout, tensor.shape, 0, 1).value();
      ASSERT_EQ(part.dtype, dtype);
      ASSERT_EQ(part.bytes, encode(dtype, tensor.numbers).bytes) << name;
    }
  }
}

TEST_F(PlanTest, CutsByARuleOverNeighbouringRanks) {
  const Dense whole = random_dense(random, {8, 3});
  add("fc1.weight", whole, DType::f32, parse_split("slice(0,1:1)"));
  const Plan plan = finish();
  const auto ranks = shard(whole, parse_layout("dp[0/2]=replicated tp[0/2]=slice(0,1:1)"));
  for (int rank = 0; rank < 4; ++rank) {
    EXPECT_EQ(plan.weight("fc1.weight", {}, {4, 3}, rank, 4).value().bytes,
              encode(DType::f32, ranks[rank].tensor.numbers).bytes);
  }
}

TEST_F(PlanTest, FindsAWeightByItsNameInTheReference) {
  add("layers.3.gain", {{}, {7}});
  const Plan plan = finish({{"head", "output"}, {"blocks.*", "layers.*"}});
  EXPECT_EQ(plan.weight("blocks.3.gain", {}, {}, 0, 1).value().bytes,
            encode(DType::f32, {7}).bytes);
  EXPECT_FALSE(plan.weight("blocks.4.gain", {}, {}, 0, 1));
}

TEST_F(PlanTest, RefusesAShardWhosePlaceIsUnknown) {
  add("fc1.weight", random_dense(random, {8, 3}));
  const Plan plan = finish();
  for (const char* layout : {"", "tp[0/2]=slice(1)", "tp[0/2]=slice(2)"}) {
    const auto load = [&] { return plan.weight("fc1.weight", parse_layout(layout), {4, 3}, 5, 8); };
    EXPECT_TRUE(mentions(refusal(load), "fc1.weight on rank 5"));
  }
}

}  // namespace
}  // namespace ttrace::test
