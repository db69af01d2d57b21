#include <gtest/gtest.h>

#include <cmath>
#include <fstream>
#include <sstream>

#include "scratch_folder.h"
#include "small_traces.h"
#include "thread_communicator.h"
#include "ttrace/live_check.h"
#include "ttrace/trace.h"

namespace ttrace::test {
namespace {

/// The findings, and every bit of the statistics.
std::string exactly(const Report& report) {
  std::ostringstream text;
  text << summary_of(report) << std::hexfloat;
  for (const ComparedTensor& c : report.compared)
    text << '\n' << c.statistics.error << ' ' << c.statistics.gain << ' ' << c.statistics.row;
  for (const Finding& f : report.findings)
    text << '\n'
         << to_string(f.tensor.value()) << ' ' << to_string(f.cause) << ' '
         << describe_ranks(f.ranks);
  return text.str();
}

/// One activation of several stripes and checksum blocks, cut on both of its last dims.
class LargeTensor : public testing::Test {
 protected:
  void SetUp() override {
    Random random(7);
    whole = random_dense(random, {3, 1100, 98});
    near = whole;
    for (double& number : near.numbers)
      number = static_cast<float>(number + (random.real() * 1e-5));
    const Recorded input = of_model(Role::input, random_dense(random, {3, 5}));
    write_trace(reference.path(), {{input, of_layer(Role::output, whole)}});
    for (const Held& part : shard(near, parse_layout("cp[0/2]=zigzag(1) tp[0/2]=slice(2)"))) {
      ranks.push_back({input, of_layer(Role::output, part.tensor)});
      ranks.back().back().record.layout = part.layout;
    }
    write_trace(candidate.path(), ranks);
  }

  std::vector<Report> compare_with(int members, int threads) const {
    return ThreadCommunicator::run(members, [&](Communicator& communicator) {
      return compare(reference.path(), candidate.path(),
                     {.threads = threads, .communicator = &communicator});
    });
  }

  Dense whole;
  Dense near;
  Ranks ranks;
  ScratchFolder reference;
  ScratchFolder candidate;
};

TEST_F(LargeTensor, AnyExecutorGivesTheSameBitsWhichAreTheOraclesAndReadsEachByteOnce) {
  const Report alone = compare_with(1, 1).front();
  double dd = 0;
  double rr = 0;
  for (std::size_t i = 0; i < whole.numbers.size(); ++i) {
    dd += std::pow(near.numbers[i] - whole.numbers[i], 2);
    rr += std::pow(whole.numbers[i], 2);
  }
  ASSERT_EQ(alone.verdict, Verdict::match) << summary_of(alone);
  EXPECT_EQ(alone.compared.back().statistics.count, std::ssize(whole.numbers));
  EXPECT_NEAR(alone.compared.back().statistics.error / std::sqrt(dd / rr), 1, 1e-5);
  for (const auto& [members, threads] : {std::pair(1, 3), {2, 1}, {3, 2}, {5, 1}}) {
    const auto before = bytes_read();
    for (const Report& report : compare_with(members, threads))
      EXPECT_EQ(exactly(report), exactly(alone)) << members << " x " << threads;
    EXPECT_NEAR((bytes_read() - before) / (2.0 * sizeof(float) * whole.numbers.size()), 1, 0.01);
  }
}

TEST_F(LargeTensor, AFlipInAnyBlockIsDamageToEveryMemberAndNoFinding) {
  for (const auto& path : {step_path(reference.path(), 0, 0), step_path(candidate.path(), 0, 3)}) {
    const Record record = TraceFile(path).records().back().record();
    for (auto at = record.bytes() - 1; at >= 0; at -= 3 * kChecksumBlock) {
      const auto flip = [&] {
        std::fstream file(path, std::ios::in | std::ios::out | std::ios::binary);
        const int byte = file.seekg(record.offset + at).get();
        file.seekp(record.offset + at).put(static_cast<char>(byte ^ 0x10));
      };
      flip();
      for (const Report& report : compare_with(2, 2)) {
        ASSERT_EQ(report.verdict, Verdict::incomparable);
        EXPECT_TRUE(problem_of(report).value().summary.starts_with(path.string()))
            << summary_of(report);
      }
      flip();
    }
  }
}

TEST_F(LargeTensor, TheLiveCheckSendsNoSlicesBetweenRanks) {
  std::size_t sent = 0;
  const auto live = [&](Communicator& communicator) {
    return LiveCheck(reference.path(), {}).add(held_step(ranks, communicator.rank()), communicator);
  };
  const double stored = compare_with(1, 1).front().compared.back().statistics.error;
  for (const Report& report : ThreadCommunicator::run(4, live, &sent)) {
    ASSERT_EQ(report.verdict, Verdict::match) << summary_of(report);
    EXPECT_NEAR(report.compared.back().statistics.error / stored, 1, 1e-9);
  }
  EXPECT_LT(sent, 10'000);
}

TEST_F(LargeTensor, OneRanksDamagedCopyOfTheReferenceIsNoFinding) {
  const ScratchFolder copy;
  const auto path = step_path(copy.path(), 0, 0);
  std::filesystem::copy(step_path(reference.path(), 0, 0), path);
  const auto offset = TraceFile(path).records().back().offset;
  // The first element is rank 0's to compare.
  for (const char byte : {'\x41', '\x42', '\x43', '\x44'}) {
    std::fstream(path, std::ios::in | std::ios::out | std::ios::binary).seekp(offset + 3).put(byte);
    const auto reports = ThreadCommunicator::run(4, [&](Communicator& communicator) {
      return LiveCheck((communicator.rank() == 0 ? copy : reference).path(), {})
          .add(held_step(ranks, communicator.rank()), communicator);
    });
    for (const Report& report : reports) EXPECT_NE(report.verdict, Verdict::diverged);
  }
}

TEST_F(LargeTensor, RanksThatCaptureDifferentPartsNeverMatch) {
  const auto reports = ThreadCommunicator::run(4, [&](Communicator& communicator) {
    HeldStep step = held_step(ranks, communicator.rank());
    if (communicator.rank() == 1) step.header.facts["exclude:head*"] = "2";
    return LiveCheck(reference.path(), {}).add(std::move(step), communicator);
  });
  for (const Report& report : reports)
    EXPECT_TRUE(problem_of(report).value().summary.starts_with("the ranks of one run captured"));
}

TEST_F(LargeTensor, MembersThatSeeOtherFoldersAllRefuse) {
  const auto reports = ThreadCommunicator::run(3, [&](Communicator& communicator) {
    return compare(reference.path(), (communicator.rank() == 1 ? reference : candidate).path(),
                   {.communicator = &communicator});
  });
  const auto lost = ThreadCommunicator::run(3, [&](Communicator& communicator) {
    return compare(reference.path() / (communicator.rank() == 2 ? "absent" : ""), candidate.path(),
                   {.communicator = &communicator});
  });
  for (int rank = 0; rank < 3; ++rank) {
    EXPECT_TRUE(problem_of(reports[rank]).value().summary.starts_with("the ranks do not all see"));
    EXPECT_EQ(problem_of(lost[rank]).value().evidence.back(),
              "rank 2 met this, but not every rank did");
  }
}

TEST(LiveCheck, GivesEveryRankWhatCompareFindsInAnyLayout) {
  using enum Split::Kind;
  const auto findings = [](const Report& report) {
    std::string text = summary_of(report);
    for (const Finding& f : report.findings)
      text += "\n" + to_string(f.tensor.value()) + " " + std::string(to_string(f.cause)) +
              describe_ranks(f.ranks);
    return text;
  };
  for (int seed = 0; seed < 24; ++seed) {
    Random random(seed);
    const bool declared = seed % 4 < 2;
    const Sharding sharding =
        random_sharding(random, {{replicated, sliced, sliced, zigzag, sum}, !declared, 8});
    SCOPED_TRACE("seed " + std::to_string(seed) + ": " + describe(sharding));
    const std::vector roles = {Role::output, Role::output_grad};
    Ranks ranks = sharded_run(seed, sharding, roles, declared);
    auto& changed = random.pick(ranks).back().numbers;
    const bool wrong = seed % 2 == 1 && !changed.empty();
    if (wrong) random.pick(changed) += 20;
    const ScratchFolder reference;
    const ScratchFolder candidate;
    write_trace(reference.path(), sharded_run(seed, {sharding.whole}, roles, false));
    write_trace(candidate.path(), ranks);

    const Report stored = compare(reference.path(), candidate.path());
    EXPECT_EQ(stored.verdict, wrong ? Verdict::diverged : Verdict::match);
    const auto reports =
        ThreadCommunicator::run(static_cast<int>(ranks.size()), [&](Communicator& communicator) {
          return LiveCheck(reference.path(), {})
              .add(held_step(ranks, communicator.rank()), communicator);
        });
    EXPECT_EQ(findings(reports.front()), findings(stored));
    for (const Report& report : reports) EXPECT_EQ(exactly(report), exactly(reports.front()));
  }
}

}  // namespace
}  // namespace ttrace::test
