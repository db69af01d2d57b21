#include "diagnose/diagnose.h"

#include <algorithm>
#include <cmath>

#include "causes/causes.h"
#include "clipping.h"
#include "culprit.h"
#include "suspects.h"

namespace ttrace {
namespace {

using Findings = std::vector<Finding>;
using Differing = std::vector<const TensorResult*>;

bool same_fault(const Finding& a, const Finding& b) {
  const bool of_calls = a.phase == Phase::forward || a.phase == Phase::backward;
  const bool of_whole_run = b.subject.empty() && !b.excess;
  if (a.phase != b.phase || of_whole_run || (of_calls && kind_of(a.module) != kind_of(b.module)))
    return false;
  if (a.phase == Phase::setup && a.excess && b.excess && !a.module.empty() && a.module == b.module)
    return true;
  if (a.factor && b.factor) return std::abs((*a.factor / *b.factor) - 1) <= 0.1;
  // These two say only how far a difference reaches, which varies from tensor to tensor.
  const auto is_vague = [](Cause cause) {
    return cause == Cause::localized || cause == Cause::unexplained;
  };
  if (of_calls && (a.cause == Cause::unexplained || b.cause == Cause::unexplained)) return true;
  return a.cause == b.cause || (is_vague(a.cause) && is_vague(b.cause));
}

/// A skipped module comes before the first tensor that shows the gap.
Finding blame_forward(const CheckInput& in, const TensorResult& first) {
  for (const TensorResult& result : std::span(in.results.all).first(first.index())) {
    if (result.status != Status::missing || result.phase != Phase::forward) continue;
    if (const auto skipped = skipped_call(in, result)) return *skipped;
  }
  return blame_call(in, first);
}

/// A module whose backward pass had ended before the first wrong tensor owes a wrong gradient to
/// another fault.
Findings blame_backward(const CheckInput& in, const TensorResult& first) {
  std::set<std::string> finished;
  for (const TensorResult& result : in.results.all) {
    const bool before = result.index() < first.index();
    if (before && result.id().role == Role::input_grad) finished.insert(result.id().module);
    if (!before && is_backward(result.id().role)) finished.erase(result.id().module);
  }
  Findings findings = {blame_call(in, first)};
  const auto has_finished = [&](const std::string& module) { return finished.contains(module); };
  for (Finding& other : explain_gradients(in, has_finished)) {
    // Clipping passes any fault on to every gradient, as a common factor.
    if (other.cause != Cause::scale) findings.push_back(std::move(other));
  }
  return findings;
}

/// A factor that most gradients share is one fault, of the whole model.
Findings merge_common_factor(const CheckInput& in, Findings findings) {
  const auto first =
      std::ranges::find_if(findings, [](const Finding& f) { return bool{f.factor}; });
  if (first == findings.end()) return findings;
  Finding common = *first;
  const auto shares_it = [&](const Finding& finding) { return same_fault(finding, common); };
  const auto alike = std::ranges::count_if(findings, shares_it);
  const auto compared = std::ranges::count_if(in.results.all, [](const TensorResult& result) {
    return result.id().role == Role::gradient && result.comparison &&
           result.statistics().reference_norm > 0;
  });
  if (5 * alike <= 4 * compared || alike < 2) return findings;
  std::erase_if(findings, shares_it);
  // After clipping, a common factor is only the effect of another wrong gradient.
  const bool clips = in.reference.find({.step = common.step, .role = Role::grad_norm}) != nullptr;
  if (clips && !findings.empty()) return findings;
  common.subject = common.module = "";
  common.cause = Cause::scale;
  common.tensors = static_cast<int>(alike);
  common.evidence = {Evidence{"common-factor",
                              {{"all", alike == compared},
                               {"alike", alike},
                               {"total", compared},
                               {"factor", *common.factor},
                               {"sizes", sizes_equal_to(in, *common.factor)}}}};
  findings.insert(findings.begin(), std::move(common));
  return findings;
}

/// One optimizer that goes wrong can do so differently in each parameter.
Findings as_one_update_rule(Findings findings) {
  if (std::ranges::all_of(findings,
                          [&](const Finding& f) { return same_fault(f, findings.front()); }))
    return findings;
  const auto specific = [](const Finding& f) { return f.cause == Cause::replicas_disagree; };
  if (std::ranges::any_of(findings, specific)) {
    std::erase_if(findings, std::not_fn(specific));
    return findings;
  }
  for (Finding& finding : findings) {
    finding.cause = Cause::update_rule;
    finding.factor.reset();
    finding.evidence = {Evidence{"update-differs", {{"tensor", finding.tensor.value()}}}};
  }
  return findings;
}

/// Clipping by a wrong norm would spoil the gradients. If they match, the norm is right, and they
/// were all too large or too small by its factor.
Finding blame_norm(const CheckInput& in, const TensorResult& norm) {
  Finding finding = explain(in, norm);
  if (finding.cause != Cause::scale || !finding.factor || clip_factor(in.reference, in) == 1 ||
      clip_factor(in.candidate, in) == 1)
    return finding;
  finding.phase = Phase::gradients;
  finding.evidence.front() =
      Evidence{"clipped-factor",
               {{"factor", *finding.factor}, {"sizes", sizes_equal_to(in, *finding.factor)}}};
  return finding;
}

Findings root_causes(const CheckInput& in, Turn turn, const Differing& differing) {
  if (turn == Turn::forward) return {blame_forward(in, *differing.front())};
  if (turn == Turn::backward) return blame_backward(in, *differing.front());
  if (turn == Turn::gradient_norm && differing.size() == 1)
    return {blame_norm(in, *differing.front())};
  Findings findings;
  std::set<std::string> parameters;
  for (const TensorResult* result : differing) {
    // Wrong optimizer state spoils its own parameter's update.
    if (turn != Turn::optimizer || parameters.insert(parameter_name(result->id())).second)
      findings.push_back(explain(in, *result));
  }
  if (turn == Turn::optimizer) return as_one_update_rule(std::move(findings));
  if (turn != Turn::gradients) return findings;
  // A small factor on one gradient is not to be merged with the smaller one that it causes.
  const double effect = clip_factor(in.candidate, in) / clip_factor(in.reference, in);
  const auto stands_out = [&](const Finding& finding) {
    return finding.factor && std::abs(*finding.factor - effect) > 2 * std::abs(1 - effect);
  };
  if (std::ranges::any_of(findings, stands_out))
    findings = without_effect_of_clipping(in, std::move(findings));
  return without_effect_of_clipping(in, merge_common_factor(in, std::move(findings)));
}

}  // namespace

Diagnosis diagnose(const CheckInput& in, Turn turn, const CheckResult& checked) {
  Diagnosis diagnosis;
  Differing differing = checked.differing;
  if (turn == Turn::gradients && !differing.empty()) {
    // If no gradient is wrong or missing, the norms themselves are at fault.
    auto wrong = without_effect_of_unequal_clipping(in, differing);
    if (!wrong.empty() || !checked.findings.empty()) differing = std::move(wrong);
  }
  if (!differing.empty()) {
    diagnosis = turn == Turn::isolation ? diagnose_isolated(in, differing)
                                        : Diagnosis{root_causes(in, turn, differing)};
  }
  for (Finding& finding : diagnosis.findings) add_suspects(in, finding);
  // An update that was never made comes before one that is wrong.
  Findings& findings = diagnosis.findings;
  // After clipping, a factor on all gradients is only the effect of one that is missing.
  if (turn == Turn::gradients && !checked.findings.empty() &&
      in.reference.find({.step = in.reference.step(), .role = Role::grad_norm}) != nullptr)
    std::erase_if(findings, [](const Finding& finding) { return finding.subject.empty(); });
  findings.insert(turn == Turn::optimizer ? findings.begin() : findings.end(),
                  checked.findings.begin(), checked.findings.end());
  return diagnosis;
}

Findings merge_alike(Findings findings) {
  constexpr std::size_t kMaxNamed = 2;
  Findings merged;
  std::vector<std::vector<std::string>> others;
  for (Finding& finding : findings) {
    const auto known =
        std::ranges::find_if(merged, [&](const Finding& f) { return same_fault(f, finding); });
    if (known == merged.end()) {
      merged.push_back(std::move(finding));
      others.emplace_back();
      continue;
    }
    ++known->tensors;
    auto& names = others[static_cast<std::size_t>(known - merged.begin())];
    if (finding.subject != known->subject && std::ranges::count(names, finding.subject) == 0)
      names.push_back(finding.subject);
  }
  for (std::size_t i = 0; i < merged.size(); ++i) {
    auto& names = others[i];
    if (names.empty()) continue;
    const std::size_t more = names.size() - std::min(names.size(), kMaxNamed);
    names.resize(names.size() - more);
    merged[i].evidence.push_back(Evidence{"likewise", {{"names", names}, {"more", more}}});
  }
  return merged;
}

}  // namespace ttrace
