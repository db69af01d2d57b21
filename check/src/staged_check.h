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
  /// What has to change before the two runs can be compared. One launch of each makes all of it.
  struct Alterations {
    bool loads_weights = false;
    bool turns_off_dropout = false;
    std::optional<Finding> padding;  ///< To be masked.

    [[nodiscard]] bool any() const { return loads_weights || turns_off_dropout || padding; }
  };

  /// The runs as they were with dropout on.
  struct WithDropout {
    std::filesystem::path reference;
    std::filesystem::path candidate;
    Report report;
  };

  // staged_check.cpp
  void run_stages();
  void record_candidate();
  void pair_by_value();
  [[nodiscard]] Report with_padding(Report report) const;
  void settle();
  [[nodiscard]] bool needs_calibration();
  void calibrate();
  void replay_routing();
  [[nodiscard]] bool audit_masks();

  // alterations.cpp
  [[nodiscard]] bool make_comparable();
  [[nodiscard]] Alterations needed_alterations();
  void alter_reference(const Alterations& alterations);
  void alter_runs(const Alterations& alterations);

  // narrowing.cpp
  void look_past_sketches();
  void record_whole(const std::string& suffix, const std::set<std::string>& modules);
  void sharpen();
  [[nodiscard]] bool calibrate_isolation(int more_jobs);
  void isolate(Report& report);
  void compile_by_layer(Report& report);
  void find_op(Report& report, CompareOptions options);

  /// Makes `candidate_` the next recording, in a folder with this suffix.
  void start_follow_up(const std::string& suffix, const std::string& why);
  void compare_runs();
  /// Prints what has been found, because more jobs are to run before the report.
  void print_finding();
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
  std::optional<WithDropout> with_dropout_;
  std::string printed_;
  bool tried_masking_ = false;
  bool calibrated_ = false;
  bool should_narrow_ = false;
};

}  // namespace ttrace
