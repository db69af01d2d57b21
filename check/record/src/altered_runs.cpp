// The recordings that alter the job: with jitter, or with the reference's tensors substituted.
#include <fmt/format.h>

#include <algorithm>

#include "trace_folder.h"
#include "ttrace/recorder.h"

namespace ttrace {
namespace {

namespace fs = std::filesystem;

constexpr int kMaxSubstitutionRuns = 3;

/// Runs `work` with the recording's substitutes in its folder, if it takes any.
void with_substitutes(const Recording& recording, const fs::path& reference,
                      const fs::path& earlier, const std::function<void()>& work) {
  if (recording.run.substitution == Substitution::none) return work();
  const fs::path folder = recording.folder / kSubstitutesFolder;
  const Cleanup cleanup([&] {
    remove_trace_files(folder);
    fs::remove(folder);
  });
  remove_trace_files(folder);
  plan_substitutes(reference, earlier, recording.rules, recording.run.substitution, folder);
  work();
}

}  // namespace

Report Recorder::record_with_substitutes(Recording recording, const fs::path& reference,
                                         fs::path earlier, Substitution what,
                                         const CompareOptions& options) {
  recording.run.substitution = what;
  recording.run.steps.end = std::min(recording.run.steps.end, last_step(earlier) + 1);
  for (int run = 1;; ++run) {
    with_substitutes(recording, reference, earlier, [&] { record(recording); });
    Report report = compare(reference, recording.folder, options);
    const bool incomplete =
        report.remedy == Remedy::isolate_again || report.remedy == Remedy::replay_routing;
    if (!incomplete || run == kMaxSubstitutionRuns) return report;
    earlier = recording.folder;
    recording.overwrite = true;
  }
}

void Recorder::calibrate(const Recording& recording, std::optional<DType> candidate_dtype,
                         Calibration::Mode mode) {
  const Traits traits = traits_of(recording.folder);
  const bool isolated = mode == Calibration::Mode::isolated;
  Calibration calibration(coarser(traits.dtype, candidate_dtype.value_or(traits.dtype)), mode);
  Recording jittered = recording;
  jittered.folder = recording.folder / "jittered";
  jittered.log =
      recording.log.value_or(recording.folder / "calibration").replace_extension(".jittered.log");
  jittered.run.steps.end = last_step(recording.folder) + 1;
  jittered.run.ops.clear();
  jittered.run.keeps_weights = false;
  jittered.overwrite = true;
  jittered.rules = {};
  // Top-k choices are replayed, since a tie that jitter breaks the other way would pass for noise.
  if (isolated || traits.has_topk)
    jittered.run.substitution = isolated ? Substitution::activations : Substitution::routing;
  if (!trace_files(jittered.folder).empty() && !read_run(jittered.folder).value_or(Run()).jitter) {
    throw Error(fmt::format("cannot calibrate: {} holds another trace", jittered.folder.string()),
                {"the runs with jitter are recorded there"}, "move that trace away");
  }
  with_substitutes(jittered, recording.folder, recording.folder, [&] {
    const int runs = Calibration::runs_for(mode);
    for (int run = 1; run <= runs; ++run) {
      announce_job(
          fmt::format("calibrating{}, run {} of {}", isolated ? " for isolation" : "", run, runs),
          runs - run);
      jittered.run.jitter = {static_cast<std::uint64_t>(run), calibration.dtype()};
      record(jittered);
      ttrace::calibrate(calibration, recording.folder, jittered.folder);
    }
  });
  calibration.save(recording.folder);
  remove_trace_files(jittered.folder);
  std::error_code ignored;
  fs::remove(jittered.folder, ignored);
  fs::remove(*jittered.log, ignored);
}

}  // namespace ttrace
