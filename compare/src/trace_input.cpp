#include "trace_input.h"

#include <fmt/format.h>

#include <algorithm>

#include "ttrace/agree.h"

namespace ttrace {

std::vector<int> steps_among(const Trace& trace, const std::optional<Steps>& wanted,
                             const std::string& name) {
  auto steps = trace.steps();
  std::erase_if(steps, [&](int step) { return wanted && !wanted->contains(step); });
  if (!steps.empty()) return steps;
  throw Error(name + " has none of the chosen steps",
              {fmt::format("it has step {}", fmt::join(trace.steps(), ", "))},
              "choose among those with --steps");
}

std::vector<int> chosen_steps(const Trace& reference, const std::optional<Steps>& requested,
                              const std::optional<Steps>& wanted) {
  auto steps = steps_among(reference, wanted, "the reference");
  const int first =
      std::max(requested ? requested->begin : steps.front(), wanted ? wanted->begin : 0);
  if (steps.front() != first || steps.back() - first + 1 != std::ssize(steps)) {
    int lost = first;
    while (std::ranges::binary_search(steps, lost)) ++lost;
    throw Error(fmt::format("{} is incomplete: a step is missing", reference.folder().string()),
                {fmt::format("there is no {}", step_path(reference.folder(), lost, 0).string()),
                 fmt::format("it should begin with step {} and have no gap, but has step {}", first,
                             fmt::join(steps, ", "))},
                "copy the trace again, or record it anew");
  }
  return steps;
}

std::vector<TraceFile> open_together(const Trace& trace, int step, Communicator& communicator) {
  std::vector<TraceFile> files;
  agree(communicator, [&] { files = trace.open(step); });
  std::string digests;
  for (const TraceFile& file : files) digests += std::to_string(file.digest());
  expect_same(communicator, digests, fmt::format("step {} in {}", step, trace.folder().string()));
  return files;
}

void expect_one_selection(const RunGraph& run) {
  const std::string first = capture_selection(run.files().front().header());
  for (const TraceFile& file : run.files()) {
    const std::string own = capture_selection(file.header());
    if (own == first) continue;
    throw Error(fmt::format("the ranks of one run captured different parts of step {}", run.step()),
                {fmt::format("rank 0 has {}", first),
                 fmt::format("rank {} has {} {}", file.header().rank, own,
                             file.path().empty() ? "" : "in " + file.path().string())},
                "give every rank the same level, include and exclude");
  }
}

void expect_own_calibration(const std::optional<Calibration>& calibration,
                            const std::filesystem::path& folder, const RunGraph& run) {
  if (!calibration || std::ranges::count(calibration->steps(), run.step()) == 0 ||
      calibration->describes(run.step(), run.digest())) {
    return;
  }
  throw Error(
      fmt::format("{} does not belong to this trace", (folder / calibration->file()).string()),
      {fmt::format("it was measured on another recording of step {}", run.step())},
      "record the reference again with --calibrate, or remove this file to do without");
}

}  // namespace ttrace
