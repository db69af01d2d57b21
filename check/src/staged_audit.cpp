#include "staged_audit.h"

#include "reference_runs.h"
#include "ttrace/audit.h"

namespace ttrace {
namespace {

Recording nudged_run(const Recording& plain, const std::string& suffix, std::string pattern) {
  Recording nudged = plain.follow_up(suffix);
  nudged.run.nudged = {std::move(pattern)};
  return nudged;
}

/// Whether the first finding is small enough to be the round-off of a cancellation.
bool may_be_round_off(const Report& report) {
  constexpr double kGross = 0.03;
  if (report.findings.empty()) return false;
  const Finding& first = report.findings.front();
  return first.cause == Cause::wrong_derivative && first.excess && first.excess->value < kGross;
}

/// The weights whose gradients a finding suspects, beside that of its module's input.
std::vector<std::string> suspect_weights(const Report& report) {
  if (report.findings.empty() ||
      report.findings.front().evidence.front().kind != "wrong-derivative")
    return {};
  const Finding& first = report.findings.front();
  if (first.subject != first.module) return {};
  return std::get<std::vector<std::string>>(first.evidence.front().fields.back().value);
}

/// With one weight nudged alone, its module's input stays as it is.
void find_wrong_weight(Report& report, const Recording& plain, const CompareOptions& options,
                       Recorder& recorder) {
  constexpr std::size_t kMaxTried = 4;
  const auto names = suspect_weights(report);
  if (names.empty() || names.size() > kMaxTried ||
      !recorder.can_launch(static_cast<int>(names.size())))
    return;
  Finding& first = report.findings.front();
  bool are_cleared = true;
  for (const std::string& name : names) {
    const Recording alone =
        nudged_run(plain, "nudged-" + std::to_string(&name - names.data()), name);
    recorder.announce_job("narrowing it down; recording " + alone.folder.string());
    recorder.record(alone);
    const Report found = audit(plain.folder, options, alone.folder);
    are_cleared = are_cleared && found.verdict == Verdict::match &&
                  found.audit.value().tested.contains(Invariant::derivative);
    if (found.findings.empty() || found.findings.front().subject != name) continue;
    auto evidence = std::move(first.evidence);
    first = found.findings.front();
    evidence.front() = first.evidence.front();
    first.evidence = std::move(evidence);
    first.evidence.push_back(Evidence{"first-wrong-weight"});
    return;
  }
  if (are_cleared) first.evidence.push_back(Evidence{"weights-cleared"});
}

}  // namespace

Report record_and_audit(const Gate& gate, const Gate::Candidate& request,
                        const std::filesystem::path& folder, Recorder& recorder) try {
  Recording plain{.command = {"sh", "-c", request.command},
                  .folder = folder / "audited",
                  .log = folder / "audited.log",
                  .run = first_run(gate),
                  .timeout = request.timeout};
  plain.run.saves_checkpoints = false;
  plain.run.audits = gate.exact;
  // A finite difference needs every element.
  if (gate.exact && gate.sketching == Sketching::if_large) plain.run.sketching = Sketching::never;
  const bool differentiates =
      gate.exact && plain.run.sketching == Sketching::never && !gate.forward_only;
  recorder.announce_job("recording " + plain.folder.string(), differentiates ? 1 : 0);
  recorder.record_finite_steps(plain);
  if (differentiates) {
    Recording nudged = nudged_run(plain, "nudged", "*");
    nudged.folder = plain.folder / kNudgedFolder;
    recorder.announce_job("recording it again from nudged weights");
    recorder.record(nudged);
  }
  recorder.set_status("auditing");
  Report report = audit(plain.folder, request.options);
  if (may_be_round_off(report) && recorder.can_launch(1)) {
    Recording faint = nudged_run(plain, "nudged-faintly", "*");
    faint.folder = plain.folder / kFaintFolder;
    faint.run.nudges_faintly = true;
    recorder.announce_job("measuring the round-off of the finite difference");
    recorder.record(faint);
    report = audit(plain.folder, request.options);
  }
  try {
    if (request.narrow) find_wrong_weight(report, plain, request.options, recorder);
  } catch (const Error& error) {
    report.notes.push_back(Evidence{"narrowing-failed", {{"why", error.what()}}});
  }
  return report;
} catch (const Error& error) {
  return {.problem = error.problem()};
}

}  // namespace ttrace
