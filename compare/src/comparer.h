#pragma once

#include <memory>

#include "checks/check.h"
#include "judged_runs.h"
#include "translate/translator.h"
#include "ttrace/compare.h"
#include "ttrace/trace.h"

namespace ttrace {

/// Takes step after step through the stages, against a stored reference, and gathers the report.
/// Bad input throws `Error`, on all processes alike.
class Comparer {
 public:
  /// Lists the reference. `options` must outlive it.
  Comparer(const std::filesystem::path& reference, const CompareOptions& options);

  /// The reference's steps that the options choose. They have no gap.
  [[nodiscard]] const std::vector<int>& steps() const { return steps_; }

  /// Whether the reference ends before the last step that its job, or the options, asked for.
  [[nodiscard]] bool is_cut_short() const {
    const auto& asked = options_.steps ? options_.steps : requested_;
    return asked && asked->end > steps_.back() + 1;
  }

  /// Comes before the first step. `stored` is the candidate's trace, unless this is a live check.
  void begin(const Trace* stored, Communicator& communicator);
  /// Once begun: what to add to a step of the candidate for the reference's.
  [[nodiscard]] int step_offset() const { return report_.step_offset; }
  /// Takes the candidate's files of the next step.
  void add(std::vector<TraceFile> candidate, Executor& executor);
  /// The candidate lacks the next step.
  void skip(int number, Evidence why, Communicator& communicator);
  /// The candidate's last step is this one, among the chosen ones or not.
  void end(int theirs);

  /// On the steps so far.
  [[nodiscard]] Report report() const& { return finished(report_); }
  [[nodiscard]] Report report() && { return finished(std::move(report_)); }

 private:
  [[nodiscard]] Report finished(Report report) const;
  void pair_steps(const Trace& candidate);
  void note_translation(const CheckInput& in);
  void note_exactness(const CheckInput& in);
  void set_margins(const RunGraph& reference);
  void apply_checks(const CheckInput& in, TensorResults& results);
  bool take_turns(const CheckInput& in, TensorResults& results, Turn first, Turn last);
  void test_invariants(const CheckInput& in);
  void narrow_down(const CheckInput& in);

  Trace reference_;
  const CompareOptions& options_;
  std::optional<Steps> requested_;  ///< Of the reference's job.
  std::vector<int> steps_;
  std::optional<Problem> incomplete_;  ///< If either trace is marked so.
  NoiseModel model_;
  Translator translator_;
  std::unique_ptr<JudgedRuns> previous_;
  Report report_;
  std::map<TensorId, double> formula_bounds_;  ///< Of the step that is being added.
  bool waiver_spreads_ = false;  ///< A waived finding has changed what later steps start from.
};

}  // namespace ttrace
