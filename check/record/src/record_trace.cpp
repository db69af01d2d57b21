#include "ttrace/record_trace.h"

#include <fmt/format.h>

#include <algorithm>

#include "trace_folder.h"
#include "ttrace/render.h"
#include "ttrace/suggest.h"

namespace ttrace {
namespace {

namespace fs = std::filesystem;

void expect_ops_modules(const Recording& recording) {
  if (recording.run.ops.empty()) return;
  const auto modules = traits_of(recording.folder).modules;
  for (const std::string& module : recording.run.ops) {
    if (module.empty() || modules.contains(module)) continue;
    const auto close = closest_name(module, {modules.begin(), modules.end()});
    throw Error(
        fmt::format("--ops names '{}', but no such module ran", module),
        {fmt::format("{} holds the trace without its ops", recording.folder.string())},
        close ? fmt::format("did you mean '{}'?", *close) : "`ttrace show` lists the modules");
  }
}

void expect_whole_modules(const Recording& recording) {
  if (recording.run.whole.empty()) return;
  Traits traits = traits_of(recording.folder);
  traits.modules.merge(traits.owners);
  for (const std::string& pattern : recording.run.whole) {
    const auto is_named = [&](const std::string& module) {
      return module == pattern || covers(pattern, module);
    };
    if (pattern.ends_with('*') || std::ranges::any_of(traits.modules, is_named)) continue;
    const auto close = closest_name(pattern, {traits.modules.begin(), traits.modules.end()});
    throw Error(
        fmt::format("--whole names '{}', but the model has no such module", pattern),
        {fmt::format("{} holds the trace all the same", recording.folder.string())},
        close ? fmt::format("did you mean '{}'?", *close) : "`ttrace show` lists the modules");
  }
}

/// State that is not restored, such as a scheduler's, would pass for round-off and widen every
/// threshold. A new process has no such state, so only runs in one process need this test.
void expect_repeatable(const fs::path& first, const fs::path& second) {
  const Report report = compare(first, second);
  if (report.verdict == Verdict::match) return;
  std::vector<std::string> evidence;
  if (!report.findings.empty()) {
    const Finding& finding = report.findings.front();
    evidence.push_back(fmt::format("{} of step {} was different the second time",
                                   finding.tensor ? to_string(*finding.tensor) : finding.subject,
                                   finding.step));
  } else if (const auto problem = problem_of(report)) {
    evidence = problem->evidence;
    evidence.insert(evidence.begin(), problem->summary);
  }
  throw Error("cannot calibrate: the step does not repeat itself", std::move(evidence),
              "choose the data by the step's number, and list under restore= what else the step "
              "changes, such as a learning-rate scheduler");
}

}  // namespace

void record_trace(Recording recording, const RecordOptions& options, Launcher& launcher) {
  const bool substitutes = options.substitution != Substitution::none;
  if (substitutes) {
    // The first run only shows how to shard the reference's tensors.
    recording.run.stops = true;
    recording.run.steps.end = std::min(recording.run.steps.end, last_step(options.reference) + 1);
    if (std::error_code ignored; fs::equivalent(options.reference, recording.folder, ignored))
      throw Error("the reference and the new trace are one folder", {}, "record into another one");
  }
  for (const fs::path& other : {options.reference, recording.weights_from.value_or("")}) {
    if (const auto run = other.empty() ? std::nullopt : read_run(other)) {
      recording.run.without_dropout |= run->without_dropout;
      recording.run.max_loss_scale = run->max_loss_scale;
      recording.run.exact |= run->exact;
    }
  }
  const bool isolates = options.substitution == Substitution::activations;
  if ((recording.run.sketching == Sketching::always && (options.calibrate_isolation || isolates)) ||
      (isolates && traits_of(options.reference).has_sketches)) {
    throw Error("a run in isolation needs whole tensors, and not sketches", {},
                "record both runs without --sketch");
  }
  Recorder recorder(launcher);
  recorder.record(recording);
  expect_whole_modules(recording);
  expect_ops_modules(recording);
  if (substitutes) {
    recording.overwrite = true;
    recorder.record_with_substitutes(recording, options.reference, recording.folder,
                                     options.substitution, {.rules = recording.rules});
  }
  if (options.calibrate) recorder.calibrate(recording, std::nullopt, Calibration::Mode::plain);
  if (options.calibrate_isolation)
    recorder.calibrate(recording, std::nullopt, Calibration::Mode::isolated);
}

void record_in_process(Recording recording, std::optional<DType> candidate_dtype,
                       Launcher& launcher) {
  const fs::path folder = recording.folder;
  if (!trace_files(folder).empty() && !recording.overwrite) {
    throw Error(fmt::format("{} already holds a trace", folder.string()), {},
                "calibrate into a new folder, or pass overwrite=True");
  }
  const fs::path scratch = folder / ("calibrating-" + new_run_id());
  if (std::error_code error; !fs::create_directories(scratch, error)) {
    throw Error(fmt::format("cannot create a folder in {}", folder.string()), {error.message()},
                "choose another one");
  }
  const Cleanup cleanup([&] { fs::remove_all(scratch); });
  Recorder recorder(launcher);
  recording.folder = scratch / "reference";
  recorder.record(recording);
  Recording again = recording;
  again.folder = scratch / "again";
  recorder.record(again);
  expect_repeatable(recording.folder, again.folder);
  fs::remove_all(again.folder);
  recorder.calibrate(recording, candidate_dtype, Calibration::Mode::plain);

  remove_trace_files(folder);
  for (const fs::path& file : trace_files(recording.folder))
    fs::rename(file, folder / file.filename());
}

}  // namespace ttrace
