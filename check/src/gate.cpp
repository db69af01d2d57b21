#include "ttrace/gate.h"

#include <fmt/format.h>

#include <algorithm>

#include "staged_audit.h"
#include "staged_check.h"
#include "ttrace/render.h"

namespace ttrace {
namespace {

namespace fs = std::filesystem;

/// Creating the folder claims it, so concurrent checks never share one.
fs::path new_subfolder(const fs::path& parent) {
  std::error_code error;
  fs::create_directories(parent, error);
  for (int number = 1; !error; ++number) {
    fs::path folder = parent / std::to_string(number);
    if (fs::create_directory(folder, error)) return folder;
    if (error == std::errc::file_exists) error.clear();
  }
  throw Error(fmt::format("cannot create a folder in {}", parent.string()), {error.message()},
              "choose another one with --dir");
}

/// All verdicts come before any narrowing, so that narrowing cannot use up the jobs or the time
/// that another candidate needs for its verdict.
void check_candidates(const Gate& gate, const fs::path& folder,
                      std::optional<ReferenceRuns>& reference, Recorder& recorder,
                      GateReport& report) {
  const auto count = gate.candidates.size();
  std::map<std::size_t, StagedCheck> checks;
  const auto timed = [&](std::size_t i, auto work) {
    const std::string& name = gate.candidates[i].name;
    recorder.set_status_prefix(name.empty() ? "" : fmt::format("[{}/{}] {}: ", i + 1, count, name));
    const auto start = std::chrono::steady_clock::now();
    work(report.candidates[i].report);
    report.candidates[i].seconds += Duration(std::chrono::steady_clock::now() - start).count();
  };
  for (std::size_t i = 0; i < count; ++i) {
    const Gate::Candidate& candidate = gate.candidates[i];
    const bool named = !candidate.name.empty();
    const fs::path own = named ? folder / "candidates" / candidate.name : folder;
    recorder.reserve_jobs(static_cast<int>(count - i - 1));
    timed(i, [&](Report& found) {
      found = candidate.audit ? record_and_audit(gate, candidate, own, recorder)
                              : checks.try_emplace(i, candidate, own, reference.value(), recorder)
                                    .first->second.reach_verdict();
      if (named)
        recorder.launcher().print(
            fmt::format("[{}/{}] {}: {}", i + 1, count, candidate.name, outcome_of(found)));
    });
  }
  for (auto& entry : checks)
    timed(entry.first, [&](Report& found) { entry.second.narrow_down(found); });
}

}  // namespace

GateReport run_gate(const Gate& gate, Launcher& launcher) {
  GateReport report{.reference_command = gate.reference.command};
  for (const auto& candidate : gate.candidates) {
    report.candidates.push_back(
        {candidate.name,
         candidate.command,
         {.problem = Problem{"it was not run", {}, "mend what kept the check from starting"}}});
  }
  Recorder recorder(launcher, gate.max_jobs, gate.total_timeout);
  try {
    const fs::path folder = new_subfolder(gate.folder);
    report.folder = folder.string();
    recorder.reserve_jobs(static_cast<int>(gate.candidates.size()));
    std::optional<ReferenceRuns> reference;
    if (!std::ranges::all_of(gate.candidates, &Gate::Candidate::audit))
      report.reused_from = reference.emplace(gate, folder, recorder).reused_from().string();
    check_candidates(gate, folder, reference, recorder, report);
  } catch (const Error& error) {
    report.problem = error.problem();
  }
  report.jobs = recorder.jobs_launched();
  return report;
}

std::optional<Problem> catch_problem(const std::function<void()>& work) {
  try {
    work();
  } catch (const Error& error) {
    return error.problem();
  } catch (const fs::filesystem_error& error) {
    return Problem{
        "a file operation failed", {error.what()}, "check that --dir is writable and has space"};
  }
  return std::nullopt;
}

Report only_report(const GateReport& gate) {
  return gate.problem ? Report{.problem = gate.problem} : gate.candidates.front().report;
}

}  // namespace ttrace
