#include "ttrace/layout.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>

#include "checks.h"
#include "sharding_oracle.h"
#include "ttrace/plan.h"

namespace ttrace::test {
namespace {

constexpr int kLayoutCases = 500;

Sharding any_sharding(Random& random) {
  using enum Split::Kind;
  return random_sharding(random, {{replicated, sliced, sliced, sliced, zigzag, sum, mean}});
}

std::vector<LocalShape> shapes_of(const std::vector<Held>& ranks) {
  std::vector<LocalShape> shapes;
  shapes.reserve(ranks.size());
  for (const Held& held : ranks) shapes.push_back({held.layout, held.tensor.shape});
  return shapes;
}

/// Adds every shard into its region. Replicas and the terms of a mean count as an equal share.
std::vector<double> put_together(const std::vector<Held>& ranks, const Tiling& tiling) {
  std::vector<double> whole(static_cast<std::size_t>(element_count(tiling.whole)));
  for (std::size_t rank = 0; rank < ranks.size(); ++rank) {
    const double* numbers = ranks[rank].tensor.numbers.data();
    for_each_contiguous_run(tiling.regions[rank], tiling.whole,
                            [&](auto to, auto from, auto count) {
                              for (std::int64_t i = 0; i < count; ++i)
                                whole.at(to + i) += numbers[from + i];
                            });
  }
  int shares = 1;
  for (const auto& [at, split] : ranks.front().layout) {
    if (!split.cuts() && split.kind != Split::Kind::sum) shares *= at.size;
  }
  for (double& number : whole) number /= shares;
  return whole;
}

TEST(Tile, GetsARandomlyShardedTensorBackFromShardsInAnyOrder) {
  for (int seed = 0; seed < kLayoutCases; ++seed) {
    Random random(seed);
    const Sharding sharding = any_sharding(random);
    SCOPED_TRACE(describe(sharding));
    const Dense whole = random_dense(random, sharding.whole);
    auto ranks = shard(whole, sharding.mesh);
    for (Held& held : ranks) std::swap(held, random.pick(ranks));
    const auto tiling = tile(shapes_of(ranks));
    ASSERT_TRUE(tiling);
    ASSERT_EQ(tiling->whole, whole.shape);
    ASSERT_EQ(put_together(ranks, *tiling), whole.numbers);
  }
}

TEST(RegionOf, PlacesEveryShardOfARandomlyShardedTensor) {
  for (int seed = 0; seed < kLayoutCases; ++seed) {
    Random random(seed + kLayoutCases);
    const Sharding sharding = any_sharding(random);
    SCOPED_TRACE(describe(sharding));
    const Dense whole = random_dense(random, sharding.whole);
    const auto ranks = shard(whole, sharding.mesh);
    Tiling tiling{whole.shape};
    for (const Held& held : ranks) {
      tiling.regions.push_back(region_of(held.layout, whole.shape).value());
      ASSERT_EQ(shape_of(tiling.regions.back()), held.tensor.shape);
    }
    ASSERT_EQ(put_together(ranks, tiling), whole.numbers);
  }
}

TEST(Tile, NeedsEveryPositionOfAnAxisUnlessItHoldsReplicas) {
  for (int seed = 0; seed < kLayoutCases; ++seed) {
    Random random(seed + (2 * kLayoutCases));
    const Sharding sharding = any_sharding(random);
    SCOPED_TRACE(describe(sharding));
    auto shapes = shapes_of(shard(random_dense(random, sharding.whole), sharding.mesh));
    const Placement lost = random.pick(random.pick(shapes).layout);
    std::erase_if(shapes, [&](const LocalShape& s) { return std::ranges::count(s.layout, lost); });
    ASSERT_EQ(tile(shapes).has_value(), lost.split.kind == Split::Kind::replicated);
  }
}

std::optional<Tiling> tile_two(const std::string& split, const Shape& first, const Shape& second) {
  const std::vector<LocalShape> shards = {{parse_layout("tp[0/2]=" + split), first},
                                          {parse_layout("tp[1/2]=" + split), second}};
  return tile(shards);
}

TEST(Tile, JoinsContiguousShardsOfAnyLengths) {
  const Tiling tiling = tile_two("slice(0)", {1, 4}, {5, 4}).value();
  EXPECT_EQ(tiling.whole, (Shape{6, 4}));
  EXPECT_EQ(tiling.regions[1], (Region{{{1, 6}}, {{0, 4}}}));
}

TEST(Tile, RefusesShapesThatDoNotFitTogether) {
  EXPECT_FALSE(tile_two("slice(0)", {2, 4}, {2, 5}));
  EXPECT_FALSE(tile_two("slice(0)", {2, 4}, {2}));
  EXPECT_FALSE(tile_two("slice(2)", {2, 4}, {2, 4}));
  EXPECT_FALSE(tile_two("slice(0,1:1)", {2}, {6}));
  EXPECT_FALSE(tile_two("zigzag(0)", {3}, {3}));
  EXPECT_FALSE(tile_two("replicated", {2}, {3}));
  EXPECT_FALSE(tile_two("sum", {2}, {3}));
  EXPECT_FALSE(tile({}));
}

TEST(Tile, RefusesShardsThatDisagreeOnTheCut) {
  const std::vector<LocalShape> shards = {{parse_layout("tp[0/2]=slice(0)"), {2, 2}},
                                          {parse_layout("tp[1/2]=slice(1)"), {2, 2}}};
  EXPECT_FALSE(tile(shards));
}

TEST(RegionOf, CutsAsTheFrameworksDo) {
  const auto held = [](const char* layout, std::int64_t extent) {
    return region_of(parse_layout(layout), {extent}).value().front();
  };
  EXPECT_EQ(held("dp[3/4]=slice(0)", 10), (std::vector<Slice>{{9, 10}}));
  EXPECT_EQ(held("cp[0/2]=zigzag(0)", 8), (std::vector<Slice>{{0, 2}, {6, 8}}));
  EXPECT_EQ(held("cp[0/2]=zigzag(0) tp[1/2]=slice(0)", 8), (std::vector<Slice>{{6, 8}}));
  EXPECT_EQ(held("tp[1/2]=slice(0,4:1:1)", 12), (std::vector<Slice>{{4, 8}, {9, 10}, {11, 12}}));
}

TEST(RegionOf, IsNothingForAShapeThatTheLayoutCannotCut) {
  for (const char* split : {"zigzag(0)", "slice(0,1:1)", "slice(1)", "slice(-2)"}) {
    EXPECT_FALSE(region_of(parse_layout(std::string("tp[0/2]=") + split), {6})) << split;
  }
}

TEST(FirstGap, IsTheFirstRunOfIndicesThatNoRandomSliceHolds) {
  for (int seed = 0; seed < kLayoutCases; ++seed) {
    Random random(seed);
    const int extent = random.between(0, 12);
    std::vector<Slice> slices(random.between(0, 6));
    std::string covered(32, '.');
    for (Slice& slice : slices) {
      slice.begin = std::max(random.between(-4, 13), 0);
      slice.end = slice.begin + random.between(0, 8);
      std::fill(covered.begin() + slice.begin, covered.begin() + slice.end, '#');
    }
    covered.resize(extent);
    std::optional<Slice> gap;
    if (const auto begin = covered.find('.'); begin != std::string::npos) {
      const auto end = std::min(covered.find('#', begin), covered.size());
      gap = Slice{static_cast<std::int64_t>(begin), static_cast<std::int64_t>(end)};
    }
    ASSERT_EQ(first_gap(slices, extent), gap) << "seed " << seed << ": " << covered;
  }
}

TEST(LayoutText, ReadsBackWhatItWrites) {
  for (int seed = 0; seed < kLayoutCases; ++seed) {
    Random random(seed);
    Layout layout = any_sharding(random).mesh;
    for (auto& [at, split] : layout) {
      at.index = random.between(0, at.size - 1);
      ASSERT_EQ(parse_split(to_string(split)), split);
    }
    ASSERT_EQ(parse_layout(to_string(layout)), layout) << to_string(layout);
  }
}

TEST(LayoutText, IsWrittenAsTheFormatSays) {
  const Layout layout = {{{"dp", 0, 2}, {}}, {{"tp", 1, 4}, {Split::Kind::sliced, -1, {4, 1, 1}}}};
  EXPECT_EQ(to_string(layout), "dp[0/2]=replicated tp[1/4]=slice(-1,4:1:1)");
  EXPECT_EQ(to_string(Layout{}), "");
}

TEST(LayoutText, MayHaveBlanksBetweenItsParts) {
  EXPECT_EQ(parse_split(" slice( 0, 1 : 1 ) "), (Split{Split::Kind::sliced, 0, {1, 1}}));
  EXPECT_TRUE(parse_layout("  ").empty());
}

TEST(LayoutText, ThatIsMalformedIsRefusedWithTheColumn) {
  const std::vector<std::pair<std::string, int>> cases = {{"", 1},
                                                          {"shard(0)", 1},
                                                          {"slice", 6},
                                                          {"slice()", 7},
                                                          {"slice(0", 8},
                                                          {"slice(0,0)", 9},
                                                          {"slice(0,1:)", 11},
                                                          {"zigzag(0,1:1)", 9},
                                                          {"sum(0)", 4},
                                                          {"slice(0) x", 10},
                                                          {"slice(99999999999)", 7}};
  for (const auto& bad : cases) {
    const auto message = refusal([&] { return parse_split(bad.first); });
    EXPECT_TRUE(mentions(message, "'" + bad.first + "'"));
    EXPECT_TRUE(mentions(message, "column " + std::to_string(bad.second) + "\n"));
  }
}

TEST(LayoutText, WithoutAPlaceOnItsAxisIsRefused) {
  for (const char* text : {"sum", "tp[2/2]=sum", "tp[-1/2]=sum", "tp[0/0]=sum", "tp[0/2]"}) {
    EXPECT_TRUE(mentions(refusal([&] { return parse_layout(text); }), text));
  }
}

}  // namespace
}  // namespace ttrace::test
