#include "ttrace/repeat.h"

#include <fmt/format.h>

#include "ttrace/compare.h"
#include "ttrace/own_files.h"
#include "ttrace/trace.h"

namespace ttrace {
namespace {

namespace fs = std::filesystem;

/// A new folder, which goes away with all that is in it.
class Workspace {
 public:
  explicit Workspace(const fs::path& parent) : path_(parent / ("calibrating-" + new_run_id())) {
    if (std::error_code error; !fs::create_directories(path_, error)) {
      throw Error(fmt::format("cannot create a folder in {}", parent.string()), {error.message()},
                  "choose another one");
    }
  }
  Workspace(const Workspace&) = delete;
  Workspace& operator=(const Workspace&) = delete;
  ~Workspace() {
    std::error_code ignored;
    fs::remove_all(path_, ignored);
  }

  [[nodiscard]] const fs::path& path() const { return path_; }

 private:
  fs::path path_;
};

void record_once(const fs::path& folder, Run run, const Repeat& repeat) {
  fs::create_directories(folder);
  remove_own_files(folder);
  run.id = new_run_id();
  write_run(folder, run);
  repeat(folder);
}

/// State that is not put back, such as a schedule's, would pass for round-off and widen every
/// threshold. A fresh process has none, so only here does it take a run without jitter to tell.
void check_repeats(const fs::path& first, const fs::path& second) {
  const Report report = compare(first, second);
  if (report.verdict == Verdict::match) return;
  std::vector<std::string> evidence;
  if (!report.findings.empty()) {
    const Finding& finding = report.findings.front();
    evidence.push_back(fmt::format("{} of step {} was different the second time",
                                   finding.tensor.empty() ? finding.subject : finding.tensor,
                                   finding.step));
  } else if (report.problem) {
    evidence = report.problem->evidence;
    evidence.insert(evidence.begin(), report.problem->summary);
  }
  throw Error("cannot calibrate: the step does not repeat itself", std::move(evidence),
              "choose the data by the step's number, and list under restore= what else the step "
              "changes, such as a learning-rate scheduler");
}

}  // namespace

void record_calibrated(const fs::path& folder, const Run& run, std::optional<DType> other,
                       bool overwrite, const Repeat& repeat) {
  if (!own_files(folder).empty() && !overwrite) {
    throw Error(fmt::format("{} already holds a trace", folder.string()), {},
                "calibrate into a new folder, or pass overwrite=True");
  }
  const Workspace workspace(folder);
  const fs::path reference = workspace.path() / "reference";
  const fs::path again = workspace.path() / "again";
  record_once(reference, run, repeat);
  record_once(again, run, repeat);
  check_repeats(reference, again);

  const Traits own = traits_of(reference);
  Calibration calibration(coarser(own.format, other.value_or(own.format)),
                          Calibration::Mode::plain);
  Run jittered = run;
  if (own.has_choices) {
    // A tie that jitter decides the other way would pass for noise.
    jittered.substitution = Substitution::choices;
    plan_substitutes(reference, reference, {}, jittered.substitution, again / kSubstitutesFolder);
  }
  for (int seed = 1; seed <= Calibration::runs_for(Calibration::Mode::plain); ++seed) {
    jittered.jitter = {static_cast<std::uint64_t>(seed), calibration.format()};
    record_once(again, jittered, repeat);
    calibrate(calibration, reference, again);
  }
  calibration.save(reference);

  remove_own_files(folder);
  for (const fs::path& file : own_files(reference)) fs::rename(file, folder / file.filename());
}

}  // namespace ttrace
