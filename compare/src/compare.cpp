#include "ttrace/compare.h"

#include <fmt/format.h>

#include <algorithm>
#include <memory>

#include "comparer.h"
#include "crew.h"
#include "scan.h"

namespace ttrace {
namespace {

namespace fs = std::filesystem;
using State = Outcome::State;

Report compare_folders(const fs::path& reference, const fs::path& folder,
                       const CompareOptions& options, Communicator& communicator) {
  const Crew crew(options.threads, communicator);
  std::optional<Comparer> comparer;
  std::optional<Trace> candidate;
  agree(communicator, [&] {
    comparer.emplace(reference, options);
    candidate.emplace(folder);
  });
  comparer->begin(candidate->run());
  comparer->heed_marks(folder);
  const auto theirs = candidate->steps();
  expect_same(communicator, fmt::format("{}", fmt::join(theirs, " ")),
              "steps in " + folder.string());
  for (const int number : comparer->steps()) {
    if (std::ranges::binary_search(theirs, number)) {
      comparer->add(open_together(*candidate, number));
      continue;
    }
    comparer->skip(
        number,
        {fmt::format("the candidate lacks step {}", number),
         {fmt::format("{} holds step {}", folder.string(), fmt::join(theirs, ", "))},
         "record both runs with the same --steps, or choose the steps to compare with --steps"});
  }
  comparer->end(theirs.back());
  return std::move(*comparer).report();
}

}  // namespace

Report compare(const fs::path& reference, const fs::path& candidate,
               const CompareOptions& options) {
  try {
    return compare_folders(
        reference, candidate, options,
        options.communicator != nullptr ? *options.communicator : single_process());
  } catch (const Error& error) {
    return {.problem = error.problem()};
  }
}

Traits traits_of(const fs::path& trace) {
  const Trace opened(trace);
  const Catalog catalog(opened.open(opened.steps().front()));
  Traits traits{coarsest_format(catalog, false), !catalog.fact("dropout").empty(),
                !catalog.fact("choice").empty()};
  for (const CallNode& call : catalog.calls()) traits.modules.insert(call.module);
  return traits;
}

void calibrate(Calibration& calibration, const fs::path& reference, const fs::path& jittered) {
  const Trace ours(reference);
  const Trace theirs(jittered);
  const auto fail = [](std::string evidence) {
    return Error(
        "cannot calibrate: the reference's command does not repeat itself", {std::move(evidence)},
        "seed its weights and data, and keep it from resuming from a checkpoint that it wrote");
  };
  if (ours.steps() != theirs.steps()) throw fail("it traced other steps the second time");
  const Crew crew(0);
  const Rules rules;
  const Setting setting{.rules = rules, .margins = Margins(kDefaultFalseAlarmRate, 1)};
  std::unique_ptr<Step> previous;
  for (const int number : ours.steps()) {
    auto step = std::make_unique<Step>(ours.open(number), theirs.open(number), setting);
    if (!step->samples.complete()) throw fail(fmt::format("it got other data in step {}", number));
    step->tolerances.expect_jitter(calibration.format());
    judge_step(*step, previous.get(), false);
    verify_values(step->reference.files());
    verify_values(step->candidate.files());
    calibration.bind(number, step->reference.digest());
    for (const Outcome& outcome : step->outcomes) {
      if (outcome.state == State::failed && outcome.phase == Phase::setup && number == 0) {
        throw fail(fmt::format("{} was different the second time", to_string(outcome.id())));
      }
      if (outcome.fit) calibration.add(outcome.id(), outcome.fit->statistics());
    }
    previous = std::move(step);
  }
}

}  // namespace ttrace
