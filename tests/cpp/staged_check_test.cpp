#include <gtest/gtest.h>

#include <cmath>
#include <cstring>

#include "checks.h"
#include "scratch_folder.h"
#include "small_traces.h"
#include "ttrace/difference.h"
#include "ttrace/gate.h"
#include "ttrace/plan.h"
#include "ttrace/record_trace.h"
#include "ttrace/render.h"
#include "ttrace/trace.h"

namespace ttrace::test {
namespace {

using Strings = std::vector<std::string>;

double relative_distance(const std::vector<double>& values, const std::vector<double>& reference) {
  double error = 0;
  double norm = 0;
  for (std::size_t i = 0; i < values.size(); ++i) {
    error = std::hypot(error, values[i] - reference[i]);
    norm = std::hypot(norm, reference[i]);
  }
  return error / norm;
}

/// Runs a one-layer model in this process, as the job's `run.json` asks. The command names the
/// variant: "correct", "noisy", "doubled", "other-seed", "unseeded", "crash" or "silent".
class InProcessLauncher final : public Launcher {
 public:
  JobResult run(const Job& job) override {
    const std::string& command = job.arguments.back();
    if (command == "versions") {
      write_text(*job.log, "torch==2.7\n");
      return {};
    }
    jobs.push_back(job.trace->filename());
    runs.push_back(read_run(*job.trace).value());
    if (command == "crash") return {.failure = "exited with status 3", .evidence = {"its log"}};
    if (command != "silent") train(command, *job.trace, runs.back());
    return {};
  }
  void set_status(const std::string& text) override { progress += text + "\n"; }
  void print(const std::string& text) override { progress += text + "\n"; }

  Strings jobs;  ///< The name of each job's folder.
  std::vector<Run> runs;
  std::string progress;

 private:
  static constexpr int kWidth = 16;

  void train(const std::string& command, const std::filesystem::path& folder, const Run& run) {
    Random data(1);
    Random seed(command == "unseeded" ? 100 + jobs.size() : command == "other-seed" ? 3 : 2);
    const Dense input = random_dense(data, {4, kWidth});
    Dense weight = random_dense(seed, {kWidth, kWidth});
    if (!run.weights_from.empty()) {
      const auto part = Plan(folder / kPlanFile).weight("layer.weight", {}, weight.shape, 0, 1);
      std::vector<float> loaded(weight.numbers.size());
      std::memcpy(loaded.data(), part.value().bytes.data(), loaded.size() * sizeof(float));
      weight.numbers.assign(loaded.begin(), loaded.end());
    }
    Dense output{input.shape, std::vector<double>(input.numbers.size())};
    Random noise(run.jitter.value_or(Jitter()).seed);
    for (std::size_t at = 0; at < output.numbers.size(); ++at) {
      double& value = output.numbers[at];
      for (std::size_t k = 0; k < kWidth; ++k) {
        value +=
            input.numbers[at - (at % kWidth) + k] * weight.numbers[(k * kWidth) + (at % kWidth)];
      }
      if (command == "doubled") value *= 2;
      if (command == "noisy") value *= 1 + (at % 2 == 0 ? 1.3e-6 : -1.3e-6);
      if (run.jitter) value *= 1 + (2 * noise.real() * epsilon(run.jitter->dtype));
    }
    std::vector tensors = {of_model(Role::input, input), of_layer(Role::weight, weight),
                           of_layer(Role::input, input), of_layer(Role::output, output)};
    const auto substitutes = Substitutes::open(folder, 0, 0);
    const auto substitute = [&](Recorded& own) {
      const RecordView* entry = substitutes ? substitutes->find({}, own.record.id) : nullptr;
      std::vector<double> numbers = own.numbers;
      if (entry == nullptr) return numbers;
      widen(substitutes->values(*entry), numbers);
      own.record.replaced = relative_distance(own.numbers, numbers);
      return numbers;
    };
    tensors.push_back(of_model(Role::output, {output.shape, substitute(tensors.back())}));
    // The inputs are the reference's already, and nothing follows the model's output.
    for (const int index : {0, 2, 4}) substitute(tensors[index]);
    write_trace(folder, {tensors}, run.id);
  }
};

class StagedCheckTest : public testing::Test {
 protected:
  /// Each candidate is named after its command.
  GateReport check(const Strings& commands) {
    gate.candidates.clear();
    for (const std::string& command : commands) gate.candidates.push_back({command, command});
    launcher = {};
    return run_gate(gate, launcher);
  }

  Recording recording(const std::string& command) const {
    return {.command = {command}, .folder = scratch.path() / "trace", .run = {.steps = {0, 1}}};
  }

  ScratchFolder scratch;
  Gate gate{
      .reference = {.command = "correct"}, .folder = scratch.path() / "runs", .steps = Steps{0, 1}};
  InProcessLauncher launcher;
};

TEST_F(StagedCheckTest, ACandidateFarWithinRoundOffNeedsNoCalibration) {
  const Report report = only_report(check({"correct"}));
  EXPECT_EQ(report.verdict, Verdict::match);
  EXPECT_EQ(launcher.jobs, (Strings{"reference", "candidate"}));
}

TEST_F(StagedCheckTest, ANoisyCandidateMatchesAfterFourJitteredRuns) {
  testing::internal::CaptureStdout();
  testing::internal::CaptureStderr();
  const GateReport result = check({"noisy"});
  EXPECT_EQ(testing::internal::GetCapturedStdout() + testing::internal::GetCapturedStderr(), "");
  ASSERT_EQ(result.verdict(), Verdict::match) << to_text(result);
  EXPECT_EQ(only_report(result).calibration_runs, 4);
  ASSERT_EQ(launcher.jobs,
            (Strings{"reference", "candidate", "jittered", "jittered", "jittered", "jittered"}));
  for (int seed = 1; seed <= 4; ++seed)
    EXPECT_EQ(launcher.runs[seed + 1].jitter.value().seed, seed);
  EXPECT_EQ(result.jobs, 6);
  EXPECT_TRUE(mentions(launcher.progress, "noisy: calibrating, run 3 of 4 (job 5 of at least 6)"));
}

TEST_F(StagedCheckTest, UnrelatedWeightsAreReplacedByTheReferences) {
  const GateReport result = check({"other-seed"});
  EXPECT_EQ(result.verdict(), Verdict::match) << to_text(result);
  EXPECT_EQ(launcher.jobs.at(2), "candidate-loaded");
}

TEST_F(StagedCheckTest, AFaultIsIsolatedOnlyOnceEveryCandidateHasItsVerdict) {
  const GateReport result = check({"doubled", "correct"});
  const Report& report = result.candidates[0].report;
  ASSERT_EQ(report.verdict, Verdict::diverged) << to_text(result);
  EXPECT_EQ(report.findings.front().module, "layer");
  EXPECT_TRUE(report.isolated);
  EXPECT_EQ(result.candidates[1].report.verdict, Verdict::match);
  ASSERT_EQ(launcher.jobs, (Strings{"reference", "candidate", "candidate", "candidate-isolated",
                                    "reference-ops"}));
  EXPECT_EQ(launcher.runs[3].substitution, Substitution::activations);
  EXPECT_EQ(launcher.runs[4].ops, std::set<std::string>{"layer"});
  EXPECT_LT(launcher.progress.find("found so far: step 0, forward: layer (scale)"),
            launcher.progress.find("(job 3"));
}

TEST_F(StagedCheckTest, MaxJobsDropsTheOptionalStagesAndSaysSo) {
  gate.max_jobs = 2;
  const Report report = only_report(check({"doubled"}));
  EXPECT_EQ(report.verdict, Verdict::diverged);
  EXPECT_EQ(launcher.jobs, (Strings{"reference", "candidate"}));
  EXPECT_TRUE(mentions(to_json(report), "no room to isolate"));
  EXPECT_TRUE(mentions(to_json(check({"noisy"})), "no room for 4 calibration runs"));
}

TEST_F(StagedCheckTest, ACandidateThatFailsDoesNotStopTheOthers) {
  const GateReport result = check({"crash", "silent", "correct"});
  EXPECT_EQ(result.verdict(), Verdict::incomparable);
  EXPECT_TRUE(mentions(to_text(result.candidates[0].report), "exited with status 3"));
  EXPECT_TRUE(mentions(to_text(result.candidates[0].report), "its log"));
  EXPECT_TRUE(mentions(to_text(result.candidates[1].report), "wrote no trace"));
  EXPECT_EQ(result.candidates[2].report.verdict, Verdict::match);
}

TEST_F(StagedCheckTest, TheReferenceIsReusedUntilAFileThatItDependsOnChanges) {
  const auto script = scratch.path() / "train.py";
  write_text(script, "one");
  gate.reference.depends_on = {script};
  gate.reference.versions = "versions";
  EXPECT_EQ(check({"noisy"}).jobs, 6);
  EXPECT_EQ(only_report(check({"correct"})).calibration_runs, 4);
  EXPECT_EQ(launcher.jobs, Strings{"candidate"});
  write_text(script, "two");
  EXPECT_EQ(check({"noisy"}).jobs, 6);
  EXPECT_TRUE(mentions(launcher.progress, "train.py changed"));
}

TEST_F(StagedCheckTest, BothWaysToRecordGiveOneCalibration) {
  Recording in_process = recording("correct");
  in_process.folder += "-in-process";
  record_in_process(in_process, std::nullopt, launcher);
  record_trace(recording("correct"), {.calibrate = true}, launcher);
  const TensorId output = of_layer(Role::output, {}).record.id;
  const auto noise = [&](const Recording& done) {
    return Calibration::load(done.folder).value().noise(output).value().error;
  };
  EXPECT_GT(noise(in_process), 0);
  EXPECT_EQ(noise(in_process), noise(recording("correct")));
}

TEST_F(StagedCheckTest, StepsThatDoNotRepeatInOneProcessLeaveNoTrace) {
  const Recording unseeded = recording("unseeded");
  EXPECT_TRUE(mentions(refusal([&] { record_in_process(unseeded, std::nullopt, launcher); }),
                       "does not repeat itself"));
  EXPECT_TRUE(std::filesystem::is_empty(unseeded.folder));
}

}  // namespace
}  // namespace ttrace::test
