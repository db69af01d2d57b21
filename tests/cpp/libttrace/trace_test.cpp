#include "ttrace/trace.h"

#include <gtest/gtest.h>

#include "checks.h"
#include "scratch_folder.h"

namespace ttrace::test {
namespace {

class TraceFolder : public testing::Test {
 protected:
  void finish(int step, int rank, int world_size, const std::string& run = "ours") const {
    FileWriter(step_path(path, step, rank)).commit({run, step, rank, world_size}, {});
  }

  void abandon(int step, int rank) const { const FileWriter writer(step_path(path, step, rank)); }

  [[nodiscard]] std::string refusal_to_open(int step = 0) const {
    return refusal([&] { return Trace(path).open(step); });
  }

  ScratchFolder folder;
  std::filesystem::path path = folder.path();
};

TEST_F(TraceFolder, OrdersStepsAndRanksByNumberAndIgnoresOtherFiles) {
  for (int rank = 11; rank >= 0; --rank) finish(10, rank, 12);
  finish(9, 0, 1);
  for (const char* name : {"notes.txt", "step1-rank0.h5.bak", "._step9-rank0.h5"}) {
    write_text(path / name, "not ours");
  }
  const Trace trace(path);
  EXPECT_EQ(trace.steps(), (std::vector{9, 10}));
  const auto files = trace.open(10);
  ASSERT_EQ(files.size(), 12U);
  for (int rank = 0; rank < 12; ++rank) EXPECT_EQ(files[rank].header().rank, rank);
}

TEST_F(TraceFolder, ThatIsEmptyOrAbsentIsRefusedByName) {
  EXPECT_TRUE(mentions(refusal_to_open(), path));
  EXPECT_TRUE(mentions(refusal_to_open(), "empty"));
  path /= "absent";
  EXPECT_TRUE(mentions(refusal_to_open(), path));
}

TEST_F(TraceFolder, NamesAMissingRank) {
  for (const int rank : {0, 1, 3}) finish(0, rank, 4);
  EXPECT_TRUE(mentions(refusal_to_open(), "missing rank 2"));
}

TEST_F(TraceFolder, NamesARankThatDidNotFinish) {
  finish(0, 0, 2);
  abandon(0, 1);
  abandon(1, 0);
  EXPECT_TRUE(mentions(refusal_to_open(0), "rank 1 began"));
  EXPECT_TRUE(mentions(refusal_to_open(1), "rank 0 began"));
}

TEST_F(TraceFolder, OpensAFinishedStepAfterOneThatNoRankFinished) {
  abandon(0, 0);
  finish(1, 0, 1);
  EXPECT_EQ(Trace(path).open(1).size(), 1U);
}

TEST_F(TraceFolder, RefusesARankOrAStepOfAnotherRun) {
  finish(0, 0, 2);
  finish(0, 1, 2, "theirs");
  finish(1, 0, 1, "theirs");
  EXPECT_TRUE(mentions(refusal_to_open(0), "step0-rank1.h5"));
  EXPECT_TRUE(mentions(refusal_to_open(1), "step1-rank0.h5"));
}

TEST_F(TraceFolder, RefusesFilesThatAreNotOfTheRunInItsRunFile) {
  finish(0, 0, 1);
  write_run(path, {.id = "theirs"});
  EXPECT_TRUE(mentions(refusal_to_open(), "step0-rank0.h5"));
}

TEST_F(TraceFolder, DoesNotTakeACopyOfOneRankForAnother) {
  finish(0, 0, 2);
  std::filesystem::copy_file(step_path(path, 0, 0), step_path(path, 0, 1));
  EXPECT_TRUE(mentions(refusal_to_open(), "step0-rank1.h5"));
}

TEST_F(TraceFolder, WaitsForRanksOnlySoLong) {
  finish(0, 0, 2);
  EXPECT_FALSE(wait_for_ranks(path, 0, 2, std::chrono::milliseconds(20)));
  finish(0, 1, 2);
  EXPECT_TRUE(wait_for_ranks(path, 0, 2, std::chrono::milliseconds(0)));
}

TEST_F(TraceFolder, KeepsWhatTheLauncherAskedFor) {
  EXPECT_FALSE(read_run(path));
  write_run(path, {"ours", "sh -c \"train\"", {3, 5}, Jitter{UINT64_MAX, DType::bf16}, "/ref"});
  const auto run = read_run(path).value();
  EXPECT_EQ(run.id, "ours");
  EXPECT_EQ(run.command, "sh -c \"train\"");
  EXPECT_EQ(std::pair(run.steps.begin, run.steps.end), std::pair(3, 5));
  EXPECT_EQ(run.jitter.value().seed, UINT64_MAX);
  EXPECT_EQ(run.jitter.value().dtype, DType::bf16);
  EXPECT_EQ(run.weights_from, "/ref");
}

TEST_F(TraceFolder, RefusesADamagedRunFileByName) {
  finish(0, 0, 1);
  for (const char* text : {"", "{\"format\": 1", "[]", "{\"format\": 1, \"id\": 7}"}) {
    write_text(path / kRunFile, text);
    EXPECT_TRUE(mentions(refusal_to_open(), "run.json"));
  }
}

TEST(StepRange, IsReadAsAPairAnEndOrOneStep) {
  const auto read = [](const char* text) {
    const Steps steps = parse_steps(text);
    return std::pair(steps.begin, steps.end);
  };
  EXPECT_EQ(read("3:5"), std::pair(3, 5));
  EXPECT_EQ(read(":4"), std::pair(0, 4));
  EXPECT_EQ(read("7"), std::pair(7, 8));
  for (const char* text : {"", ":", "2:", "2:2", "3:1", "-1:2", "1:2:3", "x", "2147483647"}) {
    EXPECT_TRUE(mentions(refusal([&] { return read(text); }), std::string("'") + text + "'"));
  }
}

TEST(DescribeRanks, ShortensLongRunsAndCountsEachRankOnce) {
  EXPECT_EQ(describe_ranks({3, 3}), "rank 3");
  EXPECT_EQ(describe_ranks({1, 0}), "ranks 0 and 1");
  EXPECT_EQ(describe_ranks({9, 0, 1, 2, 3, 4, 5, 7}), "ranks 0-5, 7 and 9");
}

}  // namespace
}  // namespace ttrace::test
