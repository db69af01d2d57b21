#include <algorithm>

#include "checks/check.h"
#include "measure/scan.h"

namespace ttrace {
namespace {

/// The outermost ancestor of a module of which the other run has no parameter.
std::string outermost_absent(std::string module, const std::set<std::string>& present) {
  for (auto dot = module.rfind('.'); dot != std::string::npos; dot = module.rfind('.')) {
    if (present.contains(module.substr(0, dot))) break;
    module.resize(dot);
  }
  return module;
}

/// Whether the candidate has none of this role because something that ttrace does not know trains
/// it: an optimizer of other tensors, or code that updates the weights and drops their gradients.
bool is_trained_out_of_sight(const CheckInput& in, Role role) {
  const auto has = [](const RunGraph& run, Role wanted) {
    return std::ranges::any_of(run.tensors(),
                               [&](const Tensor* t) { return t->id.role == wanted; });
  };
  if (!has(in.reference, role) || has(in.candidate, role)) return false;
  return in.candidate.info().outside_parameters > in.reference.info().outside_parameters ||
         std::ranges::any_of(in.candidate.tensors(), [&](const Tensor* tensor) {
           return tensor->id.role == Role::update && !is_zero(in.executor, tensor->shards);
         });
}

CheckResult find_missing(const CheckInput& in, Role role, Phase phase) {
  if (role != Role::weight && is_trained_out_of_sight(in, role))
    return {.incomparable =
                Evidence{"unknown-optimizer",
                         {{"role", role}, {"outside", in.candidate.info().outside_parameters}}}};
  std::vector<Finding> findings;
  const auto add = [&](const TensorId& id, Cause cause, Evidence evidence) -> Finding& {
    Finding& finding = findings.emplace_back(finding_on(id, phase, in.candidate.ranks()));
    finding.cause = cause;
    finding.evidence = {std::move(evidence)};
    return finding;
  };
  const auto present = in.candidate.modules_with_weights();
  for (const TensorResult& result : in.results.all) {
    const TensorId& id = result.id();
    if (id.role != role || result.status != Status::missing || !result.tensor().missing().empty())
      continue;
    if (const Tensor* other = result.pair.candidate) {
      if (other->missing().empty() && result.reason.kind != "misaligned-sketches")
        add(id, Cause::structure, Evidence{"other-shape", {{"reason", result.reason}}});
    } else if (in.candidate.find(id, Role::weight) != nullptr) {
      add(id, Cause::never_ran,
          role == Role::gradient ? Evidence{"no-gradient"} : Evidence{"no-update"});
    } else if (role == Role::weight && in.candidate.info().patterns.empty()) {
      // With capture patterns, it may only have been left out.
      Finding& finding = add(id, Cause::never_ran, Evidence{"dropped-weight"});
      if (!present.contains(id.module))
        finding.subject = finding.module = outermost_absent(id.module, present);
    }
  }
  for (const Tensor* tensor : in.candidate.tensors()) {
    const TensorId& id = tensor->id;
    if (id.role != role || in.reference.find(id) != nullptr || in.runs.rules.ignores(id)) continue;
    if (role == Role::weight) {
      if (in.reference.info().patterns.empty()) add(id, Cause::structure, Evidence{"extra-weight"});
    } else if (in.results.first_tie == nullptr && in.reference.find(id, Role::weight) != nullptr &&
               !is_zero(in.executor, tensor->shards)) {
      add(id, Cause::structure, Evidence{"extra-training", {{"role", role}}});
    }
  }
  return {std::move(findings)};
}

}  // namespace

/// Both runs must have the same parameters, and train the same ones.
CheckResult check_missing_parameters(const CheckInput& in, Turn turn) {
  switch (turn) {
    case Turn::structure: return find_missing(in, Role::weight, Phase::setup);
    case Turn::gradients: return find_missing(in, Role::gradient, Phase::gradients);
    case Turn::optimizer: return find_missing(in, Role::update, Phase::optimizer);
    default: return {};
  }
}

}  // namespace ttrace
