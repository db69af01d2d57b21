#include "ttrace/compare.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>

#include "scratch_folder.h"
#include "small_traces.h"
#include "ttrace/trace.h"

namespace ttrace::test {
namespace {

constexpr int kTraceCases = 25;

Report compare_runs(const Ranks& reference, const Ranks& candidate) {
  const ScratchFolder ours;
  const ScratchFolder theirs;
  write_trace(ours.path(), reference);
  write_trace(theirs.path(), candidate);
  return compare(ours.path(), theirs.path());
}

/// The runs must match in every tensor, and no longer once any one element of `role` has changed.
void expect_match_until_changed(Random& random, const Ranks& reference, Ranks candidate,
                                Role role) {
  const Report correct = compare_runs(reference, candidate);
  EXPECT_TRUE(correct.verdict == Verdict::match && correct.skipped.empty()) << summary_of(correct);

  std::vector<Recorded*> shards;
  for (auto& rank : candidate) {
    for (Recorded& shard : rank) {
      const TensorId& id = shard.record.id;
      if (id.module == "layer" && id.role == role && !shard.numbers.empty()) {
        shards.push_back(&shard);
      }
    }
  }
  Recorded* changed = random.pick(shards);
  random.pick(changed->numbers) += 20;
  const Report wrong = compare_runs(reference, candidate);
  const bool seen = std::ranges::any_of(wrong.compared, [&](const ComparedTensor& c) {
    return c.id == changed->record.id && !c.matches;
  });
  EXPECT_TRUE(wrong.verdict == Verdict::diverged && seen)
      << "after a change to " << to_string(role) << " in shard "
      << std::ranges::find(shards, changed) - shards.begin() << ": " << summary_of(wrong);
}

void check_random_shardings(const Repertoire& repertoire, const std::vector<Role>& roles) {
  for (int seed = 0; seed < kTraceCases; ++seed) {
    Random random(seed);
    const Sharding sharding = random_sharding(random, repertoire);
    SCOPED_TRACE("seed " + std::to_string(seed) + ": " + describe(sharding));
    expect_match_until_changed(random, sharded_run(seed, {sharding.whole}, roles, false),
                               sharded_run(seed, sharding, roles, !repertoire.inferable),
                               random.pick(roles));
  }
}

TEST(Compare, ChecksEveryElementOfAnActivationWithADeclaredLayout) {
  using enum Split::Kind;
  check_random_shardings({{replicated, sliced, sliced, zigzag, sum, mean}, false, 12},
                         {Role::output, Role::output_grad});
}

TEST(Compare, ChecksEveryElementOfAnActivationWhoseLayoutItInfers) {
  using enum Split::Kind;
  check_random_shardings({{replicated, sliced, sliced, zigzag, sum}, true, 8},
                         {Role::output, Role::output_grad});
}

TEST(Compare, ChecksEveryElementOfAParameterWithADeclaredLayout) {
  using enum Split::Kind;
  check_random_shardings({{replicated, sliced, sliced, zigzag}, false, 12},
                         {Role::weight, Role::gradient});
}

TEST(Compare, ChecksEveryElementOfAParameterWhoseLayoutItInfers) {
  using enum Split::Kind;
  check_random_shardings({{replicated, sliced, sliced}, true, 8}, {Role::weight, Role::gradient});
}

TEST(Compare, ChecksEveryElementOfAFrozenWeightWhoseLayoutItInfers) {
  using enum Split::Kind;
  check_random_shardings({{replicated, sliced}, true, 8}, {Role::weight});
}

TEST(Compare, TakesAReferenceThatIsItselfSharded) {
  using enum Split::Kind;
  const std::vector roles = {Role::weight, Role::output, Role::gradient};
  for (int seed = 0; seed < kTraceCases; ++seed) {
    Random random(seed);
    const Sharding ours = random_sharding(random, {{replicated, sliced, zigzag}, false, 8});
    const int dim = random.between(0, static_cast<int>(ours.whole.size()) - 1);
    const Sharding theirs{ours.whole, {{{"fsdp", 0, 3}, {sliced, dim}}}};
    SCOPED_TRACE(describe(ours) + " against " + describe(theirs));
    expect_match_until_changed(random, sharded_run(seed, ours, roles, true),
                               sharded_run(seed, theirs, roles, true), random.pick(roles));
  }
}

/// Leaves each rank of the outermost axis one random range of its last tensor, as ZeRO does.
void keep_flat_ranges(Random& random, Ranks& ranks, std::size_t owners) {
  const std::size_t stride = ranks.size() / owners;
  for (std::size_t first = 0; first < stride; ++first) {
    int begin = 0;
    for (std::size_t rank = first; rank < ranks.size(); rank += stride) {
      auto& [record, numbers] = ranks[rank].back();
      const int count = static_cast<int>(numbers.size());
      const int end = rank + stride < ranks.size() ? random.between(begin, count) : count;
      record.flat = Slice{begin, end};
      numbers = {numbers.begin() + begin, numbers.begin() + end};
      begin = end;
    }
  }
}

TEST(Compare, ChecksEveryElementOfAGradientInFlatRanges) {
  using enum Split::Kind;
  const std::vector roles = {Role::weight, Role::gradient};
  for (int seed = 0; seed < kTraceCases; ++seed) {
    Random random(seed);
    Sharding sharding = random_sharding(random, {{sliced}, false, 8});
    const int owners = random.between(2, 3);
    sharding.mesh.insert(sharding.mesh.begin(), Placement{{"dp", 0, owners}, {}});
    SCOPED_TRACE("seed " + std::to_string(seed) + ": " + describe(sharding));
    Ranks candidate = sharded_run(seed, sharding, roles, true);
    keep_flat_ranges(random, candidate, owners);
    expect_match_until_changed(random, sharded_run(seed, {sharding.whole}, roles, false), candidate,
                               Role::gradient);
  }
}

TEST(Compare, MatchesSamplesHoweverTheyAreDealtToRanksAndMicrobatches) {
  for (int seed = 0; seed < kTraceCases; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    Ranks candidate(random.between(1, 3));
    const int microbatches = random.between(1, 3);
    const int rows = random.between(1, 3);
    const auto samples = std::ssize(candidate) * microbatches * rows;
    const auto batch_dim = static_cast<std::size_t>(random.between(0, 1));
    const Dense input = random_dense(random, {samples, 5});
    const Dense hidden =
        random_dense(random, batch_dim == 0 ? Shape{samples, 5, 4} : Shape{5, samples, 4});

    std::vector<std::int64_t> order(samples);
    std::iota(order.begin(), order.end(), 0);
    for (auto& sample : order) std::swap(sample, random.pick(order));
    auto next = order.begin();
    for (auto& rank : candidate) {
      for (int microbatch = 0; microbatch < microbatches; ++microbatch, next += rows) {
        const std::vector dealt(next, next + rows);
        rank.push_back(of_model(Role::input, take(input, 0, dealt), microbatch));
        rank.push_back(of_layer(Role::output, take(hidden, batch_dim, dealt), microbatch));
      }
    }
    const Ranks reference = {{of_model(Role::input, input), of_layer(Role::output, hidden)}};
    expect_match_until_changed(random, reference, candidate, Role::output);
  }
}

TEST(Compare, PairsWholeMicrobatchesWhoseRowsAreTooManyToBeSamples) {
  Random random(0);
  Ranks reference(1);
  Ranks swapped(1);
  for (const int microbatch : {0, 1}) {
    const Dense tokens = random_dense(random, {100'000});
    const Dense hidden = random_dense(random, {4, 5});
    for (auto [run, place] : {std::pair(&reference, microbatch), {&swapped, 1 - microbatch}}) {
      run->front().push_back(of_model(Role::input, tokens, place));
      run->front().push_back(of_layer(Role::output, hidden, place));
    }
  }
  expect_match_until_changed(random, reference, swapped, Role::output);
}

TEST(Compare, InfersNoLayoutThatExcusesAGradientWhichWasNotReduced) {
  const std::vector roles = {Role::weight, Role::gradient};
  Ranks candidate = sharded_run(1, {{6, 8}, parse_layout("tp[0/2]=replicated")}, roles, false);
  const Ranks partial = sharded_run(1, {{6, 8}, parse_layout("tp[0/2]=sum")}, roles, false);
  for (const std::size_t rank : {0, 1}) candidate[rank].back() = partial[rank].back();
  EXPECT_EQ(compare_runs(sharded_run(1, {{6, 8}}, roles, false), candidate).verdict,
            Verdict::diverged);
}

TEST(Compare, InfersNoLayoutThatExcusesSwappedShards) {
  const Sharding sharding{{6, 8}, parse_layout("tp[0/2]=slice(1)")};
  for (const Role role : {Role::weight, Role::output}) {
    Ranks candidate = sharded_run(1, sharding, {role}, false);
    std::swap(candidate[0], candidate[1]);
    EXPECT_EQ(compare_runs(sharded_run(1, {{6, 8}}, {role}, false), candidate).verdict,
              Verdict::diverged);
  }
}

TEST(Compare, ReadsABatchThatDataParallelRankZeroHasNoPartOf) {
  const ScratchFolder folder;
  const HeldStep step = held_step(sharded_run(1, {{6, 8}}, {Role::output}, false), 0);
  FileWriter writer(step_path(folder.path(), 0, 0));
  for (std::size_t i = 0; i < step.records.size(); ++i)
    writer.add(step.records[i], step.values[i].get());
  writer.commit({.axes = {{"dp", 1, 2}}}, step.calls);
  EXPECT_EQ(compare(folder.path(), folder.path()).verdict, Verdict::match);
}

TEST(Compare, RefusesToTryMoreLayoutsThanTheLimit) {
  const auto run = sharded_run(1, {Shape(32, 1)}, {Role::weight}, false);
  const Report report = compare_runs(run, Ranks(72, run.front()));
  EXPECT_EQ(report.verdict, Verdict::incomparable);
  EXPECT_EQ(problem_of(report).value().summary, "cannot infer how layer.weight:weight is sharded");
}

TEST(Compare, NeverOverridesADeclaredLayout) {
  const Sharding sharding{{6, 8}, parse_layout("tp[0/2]=slice(1,1:1)")};
  Ranks candidate = sharded_run(1, sharding, {Role::output}, true);
  for (auto& rank : candidate) rank.back().record.layout.front().split.sections.clear();
  EXPECT_EQ(compare_runs(sharded_run(1, {{6, 8}}, {Role::output}, false), candidate).verdict,
            Verdict::diverged);
}

}  // namespace
}  // namespace ttrace::test
