#include "blame.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "absences.h"
#include "consistency.h"
#include "culprit.h"
#include "explain.h"
#include "idle_replicas.h"
#include "premises.h"
#include "waivers.h"

namespace ttrace {
namespace {

using State = Outcome::State;
using Findings = std::vector<Finding>;

bool same_fault(const Finding& a, const Finding& b) {
  const bool of_calls = a.phase == Phase::forward || a.phase == Phase::backward;
  if (of_calls && kind_of(a.module) != kind_of(b.module)) return false;
  if (a.phase != b.phase) return false;
  if (a.factor && b.factor) return std::abs((*a.factor / *b.factor) - 1) <= 0.1;
  return a.cause == b.cause;
}

/// One finding for each cause. It names the first tensor, and counts the others.
Findings merge_alike(Findings all) {
  Findings merged;
  std::vector<std::vector<std::string>> others;
  for (Finding& finding : all) {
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
    const std::string more = names.size() > 2 ? fmt::format(" and {} more", names.size() - 2) : "";
    names.resize(std::min<std::size_t>(names.size(), 2));
    merged[i].evidence.push_back(fmt::format("likewise {}{}", fmt::join(names, ", "), more));
  }
  return merged;
}

class Blamer {
 public:
  Blamer(Step& step, const Step* previous) : step_(step), previous_(previous) {}

  /// A fault spoils all later phases, so the first phase that has one is the last looked at.
  /// After one that is waived, the search goes on in what does not depend on it.
  Blame run() {
    for (const auto phase :
         {&Blamer::carry_over, &Blamer::structure, &Blamer::scales, &Blamer::starting_values,
          &Blamer::padding, &Blamer::isolated, &Blamer::forward, &Blamer::recomputation,
          &Blamer::backward, &Blamer::gradients, &Blamer::reduction_format, &Blamer::norm,
          &Blamer::optimizer}) {
      if (!(this->*phase)()) continue;
      if (!blame_.findings.empty() || unexcused_.empty()) break;
      for (const Finding& finding : std::exchange(unexcused_, {}))
        blame_.waiver_spreads = excuse_downstream(step_, finding) || blame_.waiver_spreads;
    }
    return std::move(blame_);
  }

 private:
  /// Says whether there were any.
  bool add(Findings findings) {
    Findings kept;
    Findings waived;
    for (Finding& finding : findings) {
      const auto reason = step_.rules.waiver(finding);
      if (reason) finding.explanation = *reason;
      (reason ? waived : kept).push_back(std::move(finding));
    }
    std::ranges::copy(waived, std::back_inserter(unexcused_));
    std::ranges::move(merge_alike(std::move(kept)), std::back_inserter(blame_.findings));
    std::ranges::move(merge_alike(std::move(waived)), std::back_inserter(blame_.waived));
    return !findings.empty();
  }

  template <typename Wanted>
  Findings explain_failed(Wanted wanted) {
    Findings findings;
    for (const Outcome& outcome : step_.outcomes) {
      if (outcome.state == State::failed && wanted(outcome))
        findings.push_back(explain(step_, previous_, outcome));
    }
    return findings;
  }

  bool carry_over() { return previous_ != nullptr && add(check_carry_over(*previous_, step_)); }

  bool structure() {
    const auto samples = check_samples(step_);
    const bool model = add(absent_parameters(step_, Phase::setup));
    return (samples && add({*samples})) || model;
  }

  bool starting_values() {
    return add(explain_failed([](const Outcome& o) { return o.phase == Phase::setup; }));
  }

  bool padding() { return add(check_padding(step_)); }

  bool scales() { return add(check_scales(step_)); }

  [[nodiscard]] std::optional<std::size_t> first_failure(Phase phase) const {
    for (std::size_t i = 0; i < step_.outcomes.size(); ++i) {
      if (step_.outcomes[i].phase == phase && step_.outcomes[i].state == State::failed) return i;
    }
    return std::nullopt;
  }

  bool forward() {
    const auto index = first_failure(Phase::forward);
    if (!index) return false;
    for (std::size_t i = 0; i < *index; ++i) {
      const Outcome& outcome = step_.outcomes[i];
      if (outcome.state != State::missing || outcome.phase != Phase::forward) continue;
      if (const auto skipped = absent_call(step_, outcome)) return add({*skipped});
    }
    return add({blame_call(step_, previous_, *index)});
  }

  bool recomputation() {
    const auto differs = check_recomputation(step_);
    return differs && add({*differs});
  }

  [[nodiscard]] bool inside(int call, const std::set<int>& scopes) const {
    for (; call >= 0; call = step_.reference.call(call).parent) {
      if (scopes.contains(call)) return true;
    }
    return scopes.contains(-1);
  }

  /// The gradient of a module that was handed a partial sum, or none, is wrong through no fault of
  /// its own.
  [[nodiscard]] bool got_partial_gradient(const std::string& module) const {
    const CallNode* call = step_.reference.find_call(module, 0);
    return call != nullptr && std::ranges::any_of(call->tensors, [&](const Tensor* tensor) {
             const auto& fit = step_.find(tensor->id)->fit;
             return tensor->id.role == Role::output_grad &&
                    (!fit || fit->hypothesis.candidate.partial());
           });
  }

  /// Each tensor of an isolated run is one module's work on the reference's values, so each wrong
  /// one is a root cause. One that was not substituted spoils the rest of the call around it.
  bool isolated() {
    if (!step_.setting.isolation) return false;
    Findings findings;
    std::set<int> spoiled;
    std::set<std::string> blamed;
    for (std::size_t i = 0; i < step_.outcomes.size(); ++i) {
      const Outcome& outcome = step_.outcomes[i];
      if (outcome.tensor().call < 0) continue;
      const bool failed = outcome.state == State::failed;
      const Tensor& arrived = step_.outcomes[failed ? arrival_of(step_, i) : i].tensor();
      const int parent = step_.reference.call(arrived.call).parent;
      const bool excused = inside(author_of(step_.reference, arrived), spoiled);
      std::optional<Finding> finding;
      if (failed && !excused) finding = blame_call(step_, previous_, i);
      if (outcome.state == State::missing && !excused) finding = absent_call(step_, outcome);
      if (finding && blamed.insert(finding->module).second) findings.push_back(*finding);
      if (failed && !excused) {
        for (const Outcome* partial : unreduced_before(step_, i))
          spoiled.insert(partial->tensor().call);
        // Where the tensor lies is a guess, so its substitute may be as wrong as it is.
        const Fit& fit = outcome.fit.value();
        if (fit.statistics().angle > 0.3 && !step_.aligner.is_familiar(fit.hypothesis.candidate))
          spoiled.insert(parent);
      }
      const bool garbled =
          outcome.fit && outcome.question.candidate->shards.front().record->replaced;
      if ((failed || garbled) && !was_substituted(outcome)) {
        spoiled.insert(parent);
        blame_.leaked = blame_.leaked || can_be_substituted(outcome);
      }
    }
    if (findings.empty() && spoiled.empty()) return false;
    add(std::move(findings));
    if (const auto differs = check_recomputation(step_);
        differs && !blamed.contains(differs->module))
      add({*differs});

    auto others = explain_failed([&](const Outcome& o) {
      const CallNode* call = step_.reference.find_call(o.id().module, 0);
      return o.id().role == Role::gradient && call != nullptr && !blamed.contains(o.id().module) &&
             !inside(call->tensors.empty() ? call->parent : call->tensors.front()->call, spoiled) &&
             !got_partial_gradient(o.id().module);
    });
    // A blamed module may use another's parameter, as with a tied embedding or a bias that is
    // handed on, and clipping passes a fault on to every gradient. So only a cause of its own
    // counts.
    std::erase_if(others, [](const Finding& f) {
      return f.cause != Cause::missing_reduction && f.cause != Cause::extra_reduction &&
             f.cause != Cause::zeros;
    });
    add(std::move(others));
    return true;
  }

  bool backward() {
    const auto index = first_failure(Phase::backward);
    if (!index) return false;
    add({blame_call(step_, previous_, *index)});
    // A module whose backward pass had ended before then owes a wrong gradient to another fault.
    std::set<std::string> finished;
    for (std::size_t i = 0; i < step_.outcomes.size(); ++i) {
      const TensorId& id = step_.outcomes[i].id();
      if (i < *index && id.role == Role::input_grad) finished.insert(id.module);
      if (i >= *index && is_backward(id.role)) finished.erase(id.module);
    }
    auto others = explain_failed([&](const Outcome& o) {
      return o.id().role == Role::gradient && finished.contains(o.id().module) &&
             !got_partial_gradient(o.id().module);
    });
    // Clipping passes any fault on to every gradient, as a common factor.
    std::erase_if(others, [](const Finding& finding) { return finding.cause == Cause::scale; });
    add(std::move(others));
    return true;
  }

  bool gradients() {
    const auto is_gradient = [](const Outcome& o) { return o.id().role == Role::gradient; };
    Findings findings = explain_failed(is_gradient);
    const auto scaled = [](const Finding& finding) { return finding.factor.has_value(); };
    const auto compared = std::ranges::count_if(
        step_.outcomes, [&](const Outcome& o) { return is_gradient(o) && o.fit; });
    const auto first = std::ranges::find_if(findings, scaled);
    const auto alike =
        first == findings.end() ? 0 : std::ranges::count_if(findings, [&](const Finding& f) {
          return same_fault(f, *first);
        });
    if (5 * alike > 4 * compared && alike > 1) {
      Finding common = *first;
      std::erase_if(findings, [&](const Finding& f) { return same_fault(f, common); });
      // After clipping, a common factor is only the echo of another wrong gradient.
      if (findings.empty() ||
          step_.reference.find({.step = common.step, .role = Role::grad_norm}) == nullptr) {
        const std::string& line = common.evidence.front();
        common.evidence = {fmt::format("{} {} gradients are{}",
                                       alike == compared ? "all" : fmt::format("{} of", alike),
                                       compared, line.substr(line.find(" is ") + 3))};
        common.subject = common.module = "";
        common.cause = Cause::scale;
        common.tensors = static_cast<int>(alike);
        common.explanation = "the loss or the gradients are scaled or averaged wrongly";
        findings.insert(findings.begin(), std::move(common));
      }
    }
    std::ranges::move(absent_parameters(step_, Phase::gradients), std::back_inserter(findings));
    std::ranges::move(idle_replicas(step_, Role::gradient), std::back_inserter(findings));
    return add(std::move(findings));
  }

  bool reduction_format() { return add(check_reduction_format(step_)); }

  /// A wrong norm spoils every update.
  bool norm() {
    return add(explain_failed([](const Outcome& o) { return o.id().role == Role::grad_norm; }));
  }

  /// Wrong state spoils its own parameter's update.
  bool optimizer() {
    std::set<std::string> seen;
    Findings findings = absent_parameters(step_, Phase::optimizer);
    std::ranges::move(idle_replicas(step_, Role::update), std::back_inserter(findings));
    std::ranges::move(explain_failed([&](const Outcome& o) {
                        return o.phase == Phase::optimizer &&
                               seen.insert(parameter_name(o.id())).second;
                      }),
                      std::back_inserter(findings));
    return add(std::move(findings));
  }

  Step& step_;
  const Step* previous_;
  Blame blame_;
  Findings unexcused_;  ///< Waived in the current phase, and not merged.
};

}  // namespace

Blame blame(Step& step, const Step* previous) { return Blamer(step, previous).run(); }

}  // namespace ttrace
