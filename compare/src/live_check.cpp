#include "ttrace/live_check.h"

#include <fmt/format.h>

#include "comparer.h"

namespace ttrace {

struct LiveCheck::State {
  std::filesystem::path reference;
  CompareOptions options;
  Comparer comparer{reference, options};
  int next = comparer.steps().front();
  HeldValues held;
  std::optional<Problem> failure;
  bool matches = true;

  void add(HeldStep step, Communicator& communicator) {
    agree(communicator, [&] {
      if (step.header.step == next && step.header.rank == communicator.rank()) return;
      throw Error(
          fmt::format("the live check was to get step {} of rank {}", next, communicator.rank()),
          {fmt::format("it got step {} of rank {}", step.header.step, step.header.rank)},
          "enter one block for each step, on every rank");
    });
    // The job's other ranks have the other cores.
    Executor executor(std::max(options.threads, 1), communicator, &held);
    if (next == comparer.steps().front()) comparer.begin(nullptr, communicator);
    comparer.add(held.add_step(std::move(step), communicator), executor);
    held.forget_earlier();
    ++next;
  }
};

LiveCheck::LiveCheck(const std::filesystem::path& reference, CompareOptions options)
    : state_(new State{reference, std::move(options)}) {}

LiveCheck::~LiveCheck() = default;

Steps LiveCheck::steps() const {
  return {state_->comparer.steps().front(), state_->comparer.steps().back() + 1};
}

bool LiveCheck::undecided() const { return state_->matches && state_->next < steps().end; }

Report LiveCheck::steps_remain() const {
  const int next = state_->next;
  return {.problem = Evidence{
              "steps-remain",
              {{"next", next}, {"last", steps().end - 1}, {"begun", next > steps().begin}}}};
}

Report LiveCheck::add(HeldStep step, Communicator& communicator) {
  auto& failure = state_->failure;
  try {
    if (!failure) state_->add(std::move(step), communicator);
  } catch (const Error& error) {
    failure = error.problem();
  }
  Report report = state_->comparer.report();
  state_->matches = !failure && report.verdict == Verdict::match;
  if (failure && report.verdict != Verdict::diverged) return {.problem = failure};
  if (failure) report.notes.push_back(Evidence{"later-step-failed", {{"why", failure->summary}}});
  if (undecided()) {
    report.verdict = Verdict::incomparable;
    report.problem = steps_remain().problem;
  }
  return report;
}

std::optional<Report> LiveCheck::if_it_goes_on() const {
  if (!state_->matches || !state_->comparer.is_cut_short()) return std::nullopt;
  const int next = state_->next;
  return Report{.problem = Evidence{
                    "job-goes-on",
                    {{"last", next - 1}, {"folder", state_->reference.string()}, {"next", next}}}};
}

}  // namespace ttrace
