#include "ttrace/live_check.h"

#include <fmt/format.h>

#include "comparer.h"
#include "crew.h"

namespace ttrace {

struct LiveCheck::State {
  State(const std::filesystem::path& reference, CompareOptions given)
      : options(std::move(given)), comparer(reference, options), next(comparer.steps().front()) {}

  void add(HeldStep step, Communicator& communicator) {
    agree(communicator, [&] {
      if (step.header.step == next && step.header.rank == communicator.rank()) return;
      throw Error(
          fmt::format("the live check was to get step {} of rank {}", next, communicator.rank()),
          {fmt::format("it got step {} of rank {}", step.header.step, step.header.rank)},
          "enter one block for each step, on every rank");
    });
    // The job's other ranks have the other cores.
    const Crew crew(std::max(options.threads, 1), communicator, &held);
    if (next == comparer.steps().front()) comparer.begin(std::nullopt);
    comparer.add(held.add_step(std::move(step), communicator));
    held.forget_earlier();
    ++next;
  }

  CompareOptions options;
  Comparer comparer;
  HeldValues held;
  int next;
  std::optional<Problem> failure;
};

LiveCheck::LiveCheck(const std::filesystem::path& reference, CompareOptions options)
    : state_(std::make_unique<State>(reference, std::move(options))) {}

LiveCheck::~LiveCheck() = default;

Steps LiveCheck::steps() const {
  return {state_->comparer.steps().front(), state_->comparer.steps().back() + 1};
}

Report LiveCheck::add(HeldStep step, Communicator& communicator) {
  try {
    if (!state_->failure) state_->add(std::move(step), communicator);
  } catch (const Error& error) {
    state_->failure = error.problem();
  }
  Report report = state_->comparer.report();
  if (!state_->failure) return report;
  if (report.verdict != Verdict::diverged) return {.problem = state_->failure};
  report.notes.push_back("a later step could not be compared: " + state_->failure->summary);
  return report;
}

}  // namespace ttrace
