#include <fmt/format.h>

#include "judged_runs.h"
#include "measure/scan.h"
#include "ttrace/compare.h"
#include "ttrace/trace.h"

namespace ttrace {

void calibrate(Calibration& calibration, const std::filesystem::path& reference,
               const std::filesystem::path& jittered) {
  const Trace ours(reference);
  const Trace theirs(jittered);
  const auto fail = [](std::string evidence) {
    return Error(
        "cannot calibrate: the reference's command does not repeat itself", {std::move(evidence)},
        "seed its weights and data, and keep it from resuming from a checkpoint that it wrote");
  };
  if (ours.steps() != theirs.steps()) throw fail("it traced other steps the second time");
  Executor executor(0);
  const Rules rules;
  const NoiseModel model{Margins(kDefaultFalseAlarmRate, 1)};
  std::unique_ptr<JudgedRuns> judged;
  for (const int step : ours.steps()) {
    Correspondence runs = pair_files(ours.open(step), theirs.open(step), rules);
    if (!runs.samples.complete()) throw fail(fmt::format("it got other data in step {}", step));
    judged = std::make_unique<JudgedRuns>(std::move(runs), model, judged.get(), JudgeOptions{},
                                          executor, calibration.dtype());
    verify_values(executor, judged->runs.reference.files());
    verify_values(executor, judged->runs.candidate.files());
    calibration.bind(step, judged->runs.reference.digest());
    for (const TensorResult& result : judged->results.all) {
      if (result.status == Status::failed && result.phase == Phase::setup && step == 0)
        throw fail(fmt::format("{} was different the second time", to_string(result.id())));
      if (result.comparison) calibration.add(result.id(), result.statistics());
    }
  }
}

}  // namespace ttrace
