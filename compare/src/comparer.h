#pragma once

#include <memory>

#include "step.h"
#include "ttrace/compare.h"
#include "ttrace/trace.h"

namespace ttrace {

/// Compares step after step with a stored reference, and gathers the report. Bad input throws
/// `Error`, and on all members of the crew alike.
class Comparer {
 public:
  /// Lists the reference. `options` must outlive it.
  Comparer(const std::filesystem::path& reference, const CompareOptions& options);

  /// The reference's steps that the options choose. They have no gap.
  [[nodiscard]] const std::vector<int>& steps() const { return steps_; }

  /// Precedes the first step. `run` is what the candidate's launcher asked of it.
  void begin(const std::optional<Run>& run);
  /// If the trace in this folder is marked as incomplete, nothing matches.
  void heed_marks(const std::filesystem::path& folder);
  /// Takes the candidate's files of the next step.
  void add(std::vector<TraceFile> candidate);
  /// The candidate lacks the next step.
  void skip(int number, Problem why);
  /// The candidate's last step is this one, among the chosen ones or not.
  void end(int theirs);

  /// On the steps so far.
  [[nodiscard]] Report report() const&;
  [[nodiscard]] Report report() &&;

 private:
  void set_margins(const Catalog& reference);
  void judge(Step& step);
  void add_blame(Step& step);

  Trace reference_;
  const CompareOptions& options_;
  std::optional<Steps> asked_;  ///< Of the reference's job.
  std::vector<int> steps_;
  std::optional<Problem> marked_;
  std::optional<Setting> setting_;
  std::unique_ptr<Step> previous_;
  Report report_;
  bool waiver_spreads_ = false;
};

/// Opens a step on all members of the crew, and makes sure that they all see the same one.
[[nodiscard]] std::vector<TraceFile> open_together(const Trace& trace, int step);

}  // namespace ttrace
