#include "follow_up.h"

#include <fmt/format.h>

#include <algorithm>

#include "console.h"
#include "ttrace/own_files.h"

namespace ttrace {
namespace {

namespace fs = std::filesystem;

constexpr int kMostRounds = 3;

/// Holds a plan's substitutes for as long as runs need them.
class PlannedSubstitutes {
 public:
  PlannedSubstitutes(const Recording& recording, const fs::path& reference, const fs::path& earlier)
      : folder_(recording.folder / kSubstitutesFolder) {
    remove_own_files(folder_);
    plan_substitutes(reference, earlier, recording.rules, recording.run.substitution, folder_);
  }
  PlannedSubstitutes(const PlannedSubstitutes&) = delete;
  PlannedSubstitutes& operator=(const PlannedSubstitutes&) = delete;
  ~PlannedSubstitutes() {
    try {
      remove_own_files(folder_);
    } catch (const std::exception&) {
      return;  // They only take space, and the next plan says what is in the way.
    }
    std::error_code ignored;
    fs::remove(folder_, ignored);
  }

 private:
  fs::path folder_;
};

}  // namespace

Report record_with_substitutes(Recording recording, const fs::path& reference, fs::path earlier,
                               Substitution what, const CompareOptions& options) {
  recording.run.substitution = what;
  recording.run.steps.end = std::min(recording.run.steps.end, last_step(earlier) + 1);
  for (int round = 1;; ++round) {
    {
      const PlannedSubstitutes planned(recording, reference, earlier);
      record(recording);
    }
    Report report = compare(reference, recording.folder, options);
    const bool incomplete =
        report.remedy == Remedy::isolate_again || report.remedy == Remedy::replay_choices;
    if (!incomplete || round == kMostRounds) return report;
    earlier = recording.folder;
    recording.overwrite = true;
  }
}

void calibrate_recording(const Recording& recording, std::optional<DType> other,
                         Calibration::Mode mode) {
  const Traits own = traits_of(recording.folder);
  const bool isolated = mode == Calibration::Mode::isolated;
  Calibration calibration(coarser(own.format, other.value_or(own.format)), mode);
  Recording again = recording;
  again.folder = recording.folder / "jittered";
  again.log =
      recording.log.value_or(recording.folder / "calibration").replace_extension(".jittered.log");
  again.run.steps.end = last_step(recording.folder) + 1;
  again.run.ops.clear();
  again.overwrite = true;
  again.rules = {};
  if (!own_files(again.folder).empty() && !read_run(again.folder).value_or(Run()).jitter) {
    throw Error(fmt::format("cannot calibrate: {} holds another trace", again.folder.string()),
                {"the runs with jitter are recorded there"}, "move that trace away");
  }
  {
    // A tie that jitter decides the other way would pass for noise.
    std::optional<PlannedSubstitutes> planned;
    if (isolated || own.has_choices) {
      again.run.substitution = isolated ? Substitution::activations : Substitution::choices;
      planned.emplace(again, recording.folder, recording.folder);
    }
    const int runs = Calibration::runs_for(mode);
    for (int run = 0; run < runs; ++run) {
      set_activity(fmt::format("calibrating{}, run {} of {}", isolated ? " for isolation" : "",
                               run + 1, runs));
      again.run.jitter = {static_cast<std::uint64_t>(run) + 1, calibration.format()};
      record(again);
      calibrate(calibration, recording.folder, again.folder);
    }
  }
  calibration.save(recording.folder);
  remove_own_files(again.folder);
  std::error_code ignored;
  fs::remove(again.folder, ignored);
  fs::remove(*again.log, ignored);
}

}  // namespace ttrace
