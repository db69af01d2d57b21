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

  /// Compares the next of those steps, together with the job's other ranks, which all call this.
  /// All get the same report, on the steps so far. Bad input, or a failure of the communicator,
  /// gives the verdict `incomparable` from then on, unless an earlier step diverged. The step is
  /// kept until the next one has been compared.
  [[nodiscard]] Report add(HeldStep step, Communicator& communicator);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace ttrace
