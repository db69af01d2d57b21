#pragma once

#include <string>

#include "ttrace/live_check.h"
#include "ttrace/shortfall.h"
#include "ttrace/trace.h"

namespace ttrace {

/// A live check whose report is at every moment the one that a job which ended there deserves.
class LiveRun {
 public:
  LiveRun(const std::filesystem::path& reference, const CompareOptions& options)
      : reference_(reference), check_(reference, options), next_(check_.steps().begin) {
    const auto asked = options.steps ? options.steps : asked_steps(Trace(reference));
    cut_short_ = asked && asked->end > check_.steps().end;
  }

  [[nodiscard]] Steps steps() const { return check_.steps(); }
  /// Whether nothing is wrong so far, and steps remain.
  [[nodiscard]] bool undecided() const { return matches_ && next_ < steps().end; }

  [[nodiscard]] Report add(HeldStep step, Communicator& communicator) {
    Report report = check_.add(std::move(step), communicator);
    ++next_;
    matches_ = report.verdict == Verdict::match;
    if (undecided()) {
      report.verdict = Verdict::incomparable;
      report.problem = steps_remain();
    }
    return report;
  }

  [[nodiscard]] Problem steps_remain() const {
    Problem problem{"the job has not yet run step " + std::to_string(next_),
                    {"the check ends with step " + std::to_string(steps().end - 1)},
                    "run that many blocks, or choose fewer with steps="};
    if (next_ > steps().begin) problem.evidence.emplace_back("the steps so far match");
    return problem;
  }

  /// What becomes of a match if the job enters one more block: the reference's job may have died.
  [[nodiscard]] std::optional<Problem> if_it_goes_on() const {
    if (!cut_short_ || !matches_) return std::nullopt;
    return Problem{
        "the reference ends after step " + std::to_string(next_ - 1) + ", and the job goes on",
        {reference_.string() + " should hold step " + std::to_string(next_) + " too"},
        "see whether its job failed, or choose the steps with steps="};
  }

 private:
  std::filesystem::path reference_;
  LiveCheck check_;
  int next_;
  bool cut_short_ = false;
  bool matches_ = true;
};

}  // namespace ttrace
