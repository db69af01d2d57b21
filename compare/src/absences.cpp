#include "absences.h"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "parameters.h"
#include "scan.h"

namespace ttrace {
namespace {

using State = Outcome::State;

enum class Boundary : std::uint8_t { matches, differs, unseen };

Boundary boundary(const Step& step, const CallNode& call, bool backward) {
  bool seen = false;
  for (const Tensor* tensor : call.tensors) {
    const Role role = tensor->id.role;
    if (backward ? !is_backward(role) : role != Role::output) continue;
    const State state = step.find(tensor->id)->state;
    if (state == State::failed) return Boundary::differs;
    seen = seen || state == State::matched;
  }
  return seen ? Boundary::matches : Boundary::unseen;
}

/// The nearest call around the tensor whose boundary was compared, if that matches.
const CallNode* matching_enclosure(const Step& step, int call, bool backward) {
  for (; call >= 0; call = step.reference.call(call).parent) {
    const Boundary found = boundary(step, step.reference.call(call), backward);
    if (found != Boundary::unseen)
      return found == Boundary::matches ? &step.reference.call(call) : nullptr;
  }
  return nullptr;
}

bool all_match(const Step& step, Role role) {
  bool seen = false;
  for (const Outcome& outcome : step.outcomes) {
    if (outcome.id().role != role || outcome.state == State::excused) continue;
    if (outcome.state != State::matched) return false;
    seen = true;
  }
  return seen;
}

std::string excuse(const Step& step, const Outcome& outcome) {
  const TensorId& id = outcome.id();
  if (is_activation(id.role) || id.role == Role::buffer) {
    int call = id.role == Role::buffer ? 0 : outcome.tensor().call;
    const bool leaves = id.role == Role::output || id.role == Role::input_grad;
    if (leaves && step.reference.call(call).parent >= 0) call = step.reference.call(call).parent;
    // The model's own results are inside nothing.
    if (id.role == Role::output && call == outcome.tensor().call) return {};
    const CallNode* around = matching_enclosure(step, call, is_backward(id.role));
    if (around == nullptr) return {};
    return fmt::format("the boundary of {} matches",
                       around->module.empty() ? "the model" : around->module);
  }
  if (id.role == Role::grad_norm)
    return all_match(step, Role::gradient) ? "the gradients match" : "";
  if (id.role == Role::gradient && outcome.question.candidate == nullptr) {
    const auto known = step.layouts.find(parameter_name(id));
    const bool zero =
        known != step.layouts.end() && norm_of(outcome.tensor(), known->second.reference) == 0;
    return zero ? "it is zero in the reference" : "";
  }
  if (id.role == Role::state) {
    TensorId update = weight_of(id);
    update.role = Role::update;
    const Outcome* result = step.find(update);
    return result != nullptr && result->state == State::matched ? "the update matches" : "";
  }
  return {};
}

/// Whether the run's `include` or `exclude` patterns may be why it lacks a parameter.
bool captures_less(const Catalog& catalog) {
  return std::ranges::any_of(catalog.files().front().header().facts, [](const auto& fact) {
    return fact.first.starts_with("include:") || fact.first.starts_with("exclude:");
  });
}

/// The outermost ancestor of a module of which the other run has no parameter.
std::string outermost_absent(std::string module, const std::set<std::string>& present) {
  for (auto dot = module.rfind('.'); dot != std::string::npos; dot = module.rfind('.')) {
    if (present.contains(module.substr(0, dot))) break;
    module.resize(dot);
  }
  return module;
}

std::set<std::string> modules_with_weights(const Catalog& catalog) {
  std::set<std::string> modules;
  for (const Tensor* tensor : catalog.tensors()) {
    if (tensor->id.role != Role::weight) continue;
    for (std::string name = tensor->id.module; modules.insert(name).second;) {
      if (const auto dot = name.rfind('.'); dot != std::string::npos) name.resize(dot);
    }
  }
  return modules;
}

Finding absence(const Step& step, const TensorId& id, Phase phase, Cause cause,
                std::string evidence, std::string explanation) {
  Finding finding{.module = id.module,
                  .phase = phase,
                  .step = id.step,
                  .cause = cause,
                  .subject = parameter_name(id),
                  .tensor = to_string(id),
                  .evidence = {std::move(evidence)},
                  .explanation = std::move(explanation)};
  finding.ranks.resize(step.candidate.files().size());
  std::iota(finding.ranks.begin(), finding.ranks.end(), 0);
  return finding;
}

constexpr std::string_view kRename = "if it only has another name, rename it in a rules file";

}  // namespace

void excuse_absences(Step& step) {
  std::vector<std::pair<Outcome*, std::string>> excuses;
  for (Outcome& outcome : step.outcomes) {
    // Two implementations may apply a top-k or a dropout at different points of one module.
    const bool moved = outcome.state == State::failed && is_mark(outcome.id().module) &&
                       outcome.id().role == Role::input;
    if (outcome.state == State::missing || moved)
      excuses.emplace_back(&outcome, excuse(step, outcome));
  }
  for (const auto& [outcome, reason] : excuses) {
    if (reason.empty()) continue;
    if (outcome->fit) outcome->reason = "it differs";
    outcome->fit.reset();
    outcome->state = State::excused;
    outcome->reason += "; " + reason;
  }
}

std::vector<Finding> absent_parameters(const Step& step, Phase phase) {
  const Role role = phase == Phase::setup       ? Role::weight
                    : phase == Phase::gradients ? Role::gradient
                                                : Role::update;
  const auto present = modules_with_weights(step.candidate);
  std::vector<Finding> findings;
  for (const Outcome& outcome : step.outcomes) {
    const TensorId& id = outcome.id();
    const Tensor* other = outcome.question.candidate;
    if (id.role != role || outcome.state != State::missing || !outcome.tensor().missing().empty())
      continue;
    if (other != nullptr) {
      if (!other->missing().empty()) continue;
      findings.push_back(absence(step, id, phase, Cause::unexplained, outcome.reason,
                                 "the two models differ in shape, or a shard is missing"));
    } else if (step.candidate.find(id, Role::weight) != nullptr) {
      findings.push_back(absence(step, id, phase, Cause::never_ran,
                                 fmt::format("the candidate has no {} for it", to_string(role)),
                                 role == Role::gradient ? "it is frozen, or cut off from the loss"
                                                        : "no optimizer stepped it"));
    } else if (role == Role::weight && !captures_less(step.candidate)) {
      Finding& finding =
          findings.emplace_back(absence(step, id, phase, Cause::never_ran,
                                        "the reference has it, and no rank of the candidate does",
                                        fmt::format("it was dropped from the model; {}", kRename)));
      if (!present.contains(id.module))
        finding.subject = finding.module = outermost_absent(id.module, present);
    }
  }
  for (const Tensor* tensor : step.candidate.tensors()) {
    if (tensor->id.role != role || step.reference.find(tensor->id) != nullptr ||
        step.rules.ignores(tensor->id))
      continue;
    if (role == Role::weight && !captures_less(step.reference)) {
      findings.push_back(absence(step, tensor->id, phase, Cause::unexplained,
                                 "the candidate has it, and the reference does not",
                                 fmt::format("the two models differ in structure; {}", kRename)));
    }
    if (role != Role::weight && step.first_tie == nullptr &&
        step.reference.find(tensor->id, Role::weight) != nullptr && !is_zero(tensor->shards)) {
      findings.push_back(absence(step, tensor->id, phase, Cause::unexplained,
                                 fmt::format("only the candidate has a {} for it", to_string(role)),
                                 "the reference does not train it"));
    }
  }
  return findings;
}

std::optional<Finding> absent_call(const Step& step, const Outcome& outcome) {
  const TensorId& id = outcome.id();
  if (step.candidate.find_call(id.module, id.call) != nullptr) return std::nullopt;
  if (!modules_with_weights(step.reference).contains(id.module)) return std::nullopt;
  Finding finding =
      absence(step, id, Phase::forward, Cause::never_ran,
              "the reference calls it, and no rank of the candidate does",
              "it is skipped, as when a pipeline's stages do not add up to the model");
  finding.subject = id.module;
  return finding;
}

}  // namespace ttrace
