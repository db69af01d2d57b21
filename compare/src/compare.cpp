#include "ttrace/compare.h"

#include <fmt/format.h>

#include <algorithm>

#include "comparer.h"
#include "measure/scan.h"
#include "trace_input.h"
#include "verdict/verdict.h"

namespace ttrace {

Report compare(const std::filesystem::path& reference, const std::filesystem::path& candidate,
               const CompareOptions& options) try {
  Communicator& communicator =
      options.communicator != nullptr ? *options.communicator : single_process();
  Executor executor(options.threads, communicator);
  std::optional<Comparer> comparer;
  std::optional<Trace> trace;
  agree(communicator, [&] {
    comparer.emplace(reference, options);
    trace.emplace(candidate);
  });
  comparer->begin(&*trace, communicator);
  auto theirs = trace->steps();
  const int offset = comparer->step_offset();
  for (int& step : theirs) step += offset;
  const std::string listed = fmt::format("{}", fmt::join(theirs, ", "));
  expect_same(communicator, listed, "steps in " + candidate.string());
  for (const int step : comparer->steps()) {
    if (std::ranges::binary_search(theirs, step)) {
      comparer->add(open_together(*trace, step - offset, communicator), executor);
    } else {
      comparer->skip(step,
                     Evidence{"candidate-lacks-step",
                              {{"step", step}, {"folder", candidate.string()}, {"steps", listed}}},
                     communicator);
    }
  }
  comparer->end(theirs.back());
  return std::move(*comparer).report();
} catch (const Error& error) {
  return {.problem = error.problem()};
}

void audit_dropout(Report& report, const std::filesystem::path& reference,
                   const std::filesystem::path& candidate, const CompareOptions& options) {
  const Trace ours(reference);
  const Trace theirs(candidate);
  const NoiseModel model{Margins(options.false_alarm_rate, 1000)};
  Executor executor(options.threads);
  for (const int step : ours.steps()) {
    const Correspondence runs = pair_files(ours.open(step), theirs.open(step), options.rules);
    verify_values(executor, runs.reference.files());
    verify_values(executor, runs.candidate.files());
    const TensorResults none{&runs.reference, tolerances_for(runs, model)};
    const CheckInput in{
        runs,  none,    nullptr, step == ours.steps().front(), step == ours.steps().back(),
        false, executor};
    std::vector<Finding> findings;
    for (const Turn turn : {Turn::dropout_masks, Turn::recomputation, Turn::dropout_rates}) {
      CheckResult checked = run_checks(in, turn);
      report.audited_masks += checked.audited_masks;
      if (checked.incomparable && !report.problem) report.problem = checked.incomparable;
      std::ranges::move(checked.notes, std::back_inserter(report.notes));
      std::ranges::move(checked.findings, std::back_inserter(findings));
    }
    // Only the first that is not waived is a root cause. Waived ones are listed once a module.
    for (Finding& finding : findings) {
      finding.waiver = options.rules.waiver(finding).value_or("");
      if (finding.waiver.empty()) {
        report.findings.push_back(std::move(finding));
        break;
      }
      if (std::ranges::count(report.waived, finding.module, &Finding::module) == 0)
        report.waived.push_back(std::move(finding));
    }
    if (!report.findings.empty()) break;
  }
  std::erase_if(report.notes, [](const Evidence& note) { return note.kind == "unused-rule"; });
  report = with_verdict(std::move(report), options.rules);
}

}  // namespace ttrace
