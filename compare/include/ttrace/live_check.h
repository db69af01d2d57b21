#pragma once

#include <memory>

#include "ttrace/communicator.h"
#include "ttrace/compare.h"
#include "ttrace/held_step.h"

namespace ttrace {

/// Compares a running job with a stored reference, step by step. Each rank of the job has one.
class LiveCheck {
 public:
  /// Lists the reference, and talks to no other rank. Throws `Error`.
  LiveCheck(const std::filesystem::path& reference, CompareOptions options);
  LiveCheck(const LiveCheck&) = delete;
  LiveCheck& operator=(const LiveCheck&) = delete;
  ~LiveCheck();

  /// The steps to capture: the reference's, as far as the options choose them.
  [[nodiscard]] Steps steps() const;

  /// Whether nothing is wrong so far, and steps remain.
  [[nodiscard]] bool undecided() const;

  /// Each report is the one that a job which ended there deserves, so none matches early.
  [[nodiscard]] Report steps_remain() const;
  /// Compares the next step, together with the job's other ranks, which all call this and get the
  /// same report. Bad input, or a failed collective, gives the verdict `incomparable` from then on,
  /// unless an earlier step diverged. The step is kept until the next one has been compared.
  [[nodiscard]] Report add(HeldStep step, Communicator& communicator);
  /// What becomes of a match if the job enters one more block: the reference's job may have died.
  [[nodiscard]] std::optional<Report> if_it_goes_on() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace ttrace
