#pragma once

#include <chrono>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "ttrace/run.h"
#include "ttrace/store.h"
#include "ttrace/trace_file.h"

namespace ttrace {

/// Where a rank stores a step.
[[nodiscard]] std::filesystem::path step_path(const std::filesystem::path& folder, int step,
                                              int rank);

/// Whether ttrace writes files of this name into a trace's folder.
[[nodiscard]] bool is_trace_file(const std::string& name);

/// Waits until every rank's file of a step is there, and says whether they came in time.
bool wait_for_ranks(const std::filesystem::path& folder, int step, int world_size,
                    std::chrono::milliseconds limit);

/// As in "rank 3", "ranks 0 and 1" or "ranks 0-5, 7 and 9".
[[nodiscard]] std::string describe_ranks(std::vector<int> ranks);

/// The folder of one run. Files that are not ours are ignored.
class Trace {
 public:
  /// Lists the folder. Throws `Error` if it holds no step at all.
  explicit Trace(std::filesystem::path folder);

  [[nodiscard]] const std::filesystem::path& folder() const { return folder_; }
  [[nodiscard]] const std::optional<Run>& run() const { return run_; }
  /// The steps that any rank began, finished or not, in order.
  [[nodiscard]] std::vector<int> steps() const;

  /// The step's files by rank. Throws `Error` if one is missing, damaged or from another run.
  [[nodiscard]] std::vector<TraceFile> open(int step) const;

 private:
  struct Listing {
    std::vector<int> finished;
    std::vector<int> unfinished;
  };

  std::filesystem::path folder_;
  std::optional<Run> run_;
  std::map<int, Listing> steps_;
};

}  // namespace ttrace
