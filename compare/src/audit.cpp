#include "ttrace/audit.h"

#include <algorithm>

#include "diagnose/diagnose.h"
#include "invariants.h"
#include "judged_runs.h"
#include "measure/scan.h"
#include "trace_input.h"
#include "ttrace/missing_steps.h"

namespace ttrace {
namespace {

/// Takes the steps of one run in turn. The checks see it as the candidate.
class Auditor {
 public:
  Auditor(const Rules& rules, int threads) : rules_(rules), executor_(threads) {}

  /// `nudged` and `faint` are the same step from nudged weights, if that was recorded.
  void add(const std::vector<TraceFile>& files, const std::vector<TraceFile>& nudged,
           const std::vector<TraceFile>& faint, bool is_last) {
    verify_values(executor_, files);
    verify_values(executor_, nudged);
    verify_values(executor_, faint);
    auto runs =
        std::make_unique<Correspondence>(pair_runs(RunGraph(files), RunGraph(files), rules_));
    expect_one_selection(runs->candidate);
    const TensorResults none{&runs->reference, tolerances_for(*runs, model_)};
    const CheckInput in{*runs,   none,  previous_.get(), previous_ == nullptr,
                        is_last, false, executor_};
    ++audit_.steps;
    note_twins(runs->candidate);
    for (const auto& [turn, invariant, unused] : invariant_turns()) {
      if (!report_.findings.empty() || report_.problem) break;
      take(invariant,
           turn == Turn::derivative ? differentiate(in, nudged, faint) : run_checks(in, turn));
    }
    previous_ = std::move(runs);
  }

  [[nodiscard]] Report report() && {
    std::ranges::stable_sort(audit_.lost_digits, std::greater(),
                             [](const auto& entry) { return entry.first.error; });
    std::erase_if(audit_.tested, [](const auto& entry) { return entry.second == 0; });
    if (!report_.problem) std::ranges::move(rules_.unused(), std::back_inserter(report_.notes));
    if (!report_.problem && audit_.tested.empty() && audit_.broken.empty())
      report_.problem = Evidence{"nothing-audited"};
    if (!report_.findings.empty()) report_.problem.reset();
    report_.verdict = report_.findings.empty() ? Verdict::match : Verdict::diverged;
    if (report_.problem) report_.verdict = Verdict::incomparable;
    report_.audit = std::move(audit_);
    return std::move(report_);
  }

 private:
  CheckResult differentiate(const CheckInput& in, const std::vector<TraceFile>& nudged,
                            const std::vector<TraceFile>& faint) {
    if (nudged.empty()) return {};
    const Correspondence runs = pair_runs(RunGraph(nudged), RunGraph(in.candidate.files()), rules_);
    if (!runs.samples.same_microbatches ||
        runs.reference.files().size() != runs.candidate.files().size())
      return {.incomparable = Evidence{"does-not-repeat", {{"step", in.candidate.step()}}}};
    const auto third = faint.empty() ? nullptr : std::make_unique<RunGraph>(faint);
    return run_checks({runs, in.results, nullptr, in.is_first_step, in.is_last_step, false,
                       executor_, third.get()},
                      Turn::derivative);
  }

  void take(Invariant invariant, CheckResult checked) {
    audit_.tested[invariant] += checked.tested;
    std::ranges::move(checked.notes, std::back_inserter(report_.notes));
    if (checked.incomparable) report_.problem = checked.incomparable;
    std::vector<Finding> kept;
    std::vector<Finding> waived;
    for (Finding& finding : checked.findings) {
      audit_.broken.insert(invariant);
      finding.waiver = rules_.waiver(finding).value_or("");
      (finding.waiver.empty() ? kept : waived).push_back(std::move(finding));
    }
    report_.findings = merge_alike(std::move(kept));
    for (Finding& finding : merge_alike(std::move(waived))) {
      const auto is_same = [&](const Finding& other) {
        return other.subject == finding.subject && other.cause == finding.cause;
      };
      if (std::ranges::none_of(report_.waived, is_same))
        report_.waived.push_back(std::move(finding));
    }
  }

  /// Keeps the worst of each op at each line of each module, over ranks and steps.
  void note_twins(const RunGraph& run) {
    report_.exact = run.info().exact;
    report_.sketched = report_.sketched || run.has_sketches();
    report_.candidate_leaks = run.info().leaks;
    for (const CallNode& call : run.calls())
      audit_.depth = std::max(audit_.depth, call.depth_after);
    for (const LostDigits& lost : run.info().lost_digits) {
      const auto known = std::ranges::find_if(audit_.lost_digits, [&](const auto& entry) {
        return std::tie(entry.first.op, entry.first.module, entry.first.line) ==
               std::tie(lost.op, lost.module, lost.line);
      });
      const CallNode* call = run.find_call(lost.module, 0);
      if (known == audit_.lost_digits.end()) {
        audit_.lost_digits.emplace_back(lost, call != nullptr ? call->depth_after : audit_.depth);
      } else if (lost.error > known->first.error) {
        known->first = lost;
      }
    }
  }

  const Rules& rules_;
  Executor executor_;
  NoiseModel model_;
  std::unique_ptr<Correspondence> previous_;
  Report report_;
  Audit audit_;
};

}  // namespace

Report audit(const std::filesystem::path& trace, const CompareOptions& options,
             const std::filesystem::path& nudged) try {
  const Trace run(trace);
  if (auto problem = incomplete_marker_problem(trace)) throw Error(std::move(*problem));
  const auto if_recorded = [&](const std::filesystem::path& folder) {
    std::error_code ignored;
    return run.run().value_or(Run()).audits && std::filesystem::exists(folder, ignored)
               ? std::make_optional<Trace>(folder)
               : std::nullopt;
  };
  const auto other = if_recorded(nudged.empty() ? trace / kNudgedFolder : nudged);
  const auto faint = nudged.empty() ? if_recorded(trace / kFaintFolder) : std::nullopt;
  const auto steps = chosen_steps(run, requested_steps(run), options.steps);
  Auditor auditor(options.rules, options.threads);
  for (const int step : steps)
    auditor.add(run.open(step), other ? other->open(step) : std::vector<TraceFile>(),
                faint ? faint->open(step) : std::vector<TraceFile>(), step == steps.back());
  Report report = std::move(auditor).report();
  report.audit.value().has_ranking = run.run().value_or(Run()).audits;
  return report;
} catch (const Error& error) {
  return {.problem = error.problem()};
}

}  // namespace ttrace
