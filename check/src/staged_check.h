#pragma once

#include "reference_runs.h"

namespace ttrace {

/// Checks one candidate. Each stage records again only if the report so far calls for it.
class StagedCheck {
 public:
  /// `folder` takes the candidate's traces and logs.
  StagedCheck(const Gate::Candidate& request, const std::filesystem::path& folder,
              ReferenceRuns& references, Recorder& recorder);

  /// Runs the stages up to the verdict. A failure gives the verdict `incomparable`.
  [[nodiscard]] Report reach_verdict();
  /// If that report blames a module's call, isolates the modules and looks for the op. In any case
  /// it adds the notes of all stages.
  void narrow_down(Report& report);

 private:
  void run_stages();
  [[nodiscard]] bool load_weights();
  [[nodiscard]] std::optional<std::filesystem::path> turn_off_dropout();
  void mask_padding();
  [[nodiscard]] Report with_padding(Report report) const;
  void calibrate();
  void replay_routing();
  void sharpen();
  [[nodiscard]] bool calibrate_isolation(int more_jobs);
  void isolate(Report& report);
  void find_op(Report& report, CompareOptions options);

  /// Makes `candidate_` the next recording, in a folder with this suffix.
  void start_follow_up(const std::string& suffix, const std::string& why);
  void compare_runs();
  /// Notes it if max-jobs has no room.
  [[nodiscard]] bool has_room(int jobs, Evidence otherwise);
  /// The candidate's names for modules of the reference.
  [[nodiscard]] std::set<std::string> candidate_names(const std::set<std::string>& modules) const;

  const Gate::Candidate& request_;
  ReferenceRuns& references_;
  Recorder& recorder_;
  const Recording* reference_;  ///< The one of `references_` that is being compared with.
  Recording candidate_;         ///< The latest.
  Report report_;
  std::vector<Evidence> notes_;     ///< Kept apart, since each run replaces the report.
  std::vector<Finding> waived_;     ///< Likewise.
  std::optional<Finding> padding_;  ///< Set once the padding is masked.
  bool calibrated_ = false;
  bool should_narrow_ = false;
};

}  // namespace ttrace
