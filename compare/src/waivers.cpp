#include "waivers.h"

#include <algorithm>

namespace ttrace {
namespace {

using State = Outcome::State;

/// Says whether it needed excusing.
bool waive(Outcome& outcome) {
  if (outcome.state != State::failed && outcome.state != State::missing) return false;
  outcome.state = State::excused;
  outcome.reason = "it differs downstream of a waived finding";
  return true;
}

template <typename Wanted>
std::size_t first_outcome(const Step& step, Wanted wanted) {
  return static_cast<std::size_t>(std::ranges::find_if(step.outcomes, wanted) -
                                  step.outcomes.begin());
}

/// The first activation that a module's own tensors can have changed. Those of a module that is
/// never called may be used by the code of any module around it.
std::size_t first_use(const Step& step, std::string module) {
  while (!module.empty() && step.reference.find_call(module, 0) == nullptr) {
    const auto dot = module.rfind('.');
    module.resize(dot == std::string::npos ? 0 : dot);
  }
  const CallNode* call = step.reference.find_call(module, 0);
  return first_outcome(step, [&](const Outcome& outcome) {
    if (outcome.tensor().call < 0) return outcome.phase != Phase::setup;
    const CallNode& own = step.reference.call(outcome.tensor().call);
    if (call == nullptr || is_backward(outcome.id().role)) return true;
    if (outcome.id().role == Role::output) return own.depth_after > call->depth_before;
    return &own > call;  // Calls are listed in the order of entry.
  });
}

/// A tied weight is stored under one of its names, and used under all.
std::size_t first_use_by_any_name(const Step& step, const Finding& finding) {
  constexpr std::string_view kAlias = "alias:";
  std::size_t first = first_use(step, finding.module);
  for (const auto& [key, name] : step.reference.files().front().header().facts) {
    if (key.starts_with(kAlias) && name == finding.subject)
      first = std::min(first, first_use(step, key.substr(kAlias.size())));
  }
  return first;
}

/// Padding changes nothing until an activation has it too, as the logits have a vocabulary's.
std::size_t first_padded(const Step& step) {
  return first_outcome(step, [&](const Outcome& outcome) {
    if (outcome.id().role != Role::output || !outcome.fit) return false;
    const Alignment alignment = step.aligned(outcome).alignment;
    return !alignment.reference.empty() && !alignment.candidate.empty() &&
           step.aligner.differ_by_padding(alignment.reference.front().shape,
                                          alignment.candidate.front().shape);
  });
}

/// From here on, all of the step's outcomes may depend on the finding.
std::size_t first_downstream(const Step& step, const Finding& finding, std::size_t own) {
  const std::size_t end = step.outcomes.size();
  if (finding.cause == Cause::unmasked_padding) {
    if (const auto padded = first_padded(step); padded < end) return padded;
  }
  const Role role = own < end ? step.outcomes[own].id().role : Role::weight;
  if (is_activation(role)) {
    return std::min(own, first_outcome(step, [&](const Outcome& outcome) {
                      return outcome.tensor().call >= 0 && outcome.state == State::failed;
                    }));
  }
  if (finding.phase == Phase::setup || role == Role::weight || role == Role::buffer)
    return first_use_by_any_name(step, finding);
  // Clipping passes one gradient's fault on to all.
  const auto norm = first_outcome(step, [&](const Outcome& outcome) {
    return outcome.id().role == Role::grad_norm && outcome.state == State::failed;
  });
  if (norm < end || !finding.subject.empty()) return norm;
  return first_outcome(step,
                       [](const Outcome& outcome) { return outcome.phase > Phase::backward; });
}

}  // namespace

bool excuse_downstream(Step& step, const Finding& waived) {
  const std::size_t own = first_outcome(step, [&](const Outcome& outcome) {
    return waived.tensor.starts_with(outcome.id().module) &&
           to_string(outcome.id()) == waived.tensor;
  });
  const std::size_t first = first_downstream(step, waived, own);
  const TensorId* id = own < step.outcomes.size() ? &step.outcomes[own].id() : nullptr;
  bool spreads = false;
  for (std::size_t i = 0; i < step.outcomes.size(); ++i) {
    Outcome& outcome = step.outcomes[i];
    const bool of_parameter = id != nullptr && outcome.id().module == id->module &&
                              !is_activation(id->role) && !is_activation(outcome.id().role) &&
                              weight_of(outcome.id()).path == weight_of(*id).path;
    const bool dropped = waived.cause == Cause::never_ran && waived.phase == Phase::setup &&
                         (outcome.id().module + ".").starts_with(waived.module + ".");
    if ((i >= first || of_parameter || dropped) && waive(outcome))
      spreads = spreads || outcome.phase != Phase::setup;
  }
  return spreads;
}

void excuse_everything(Step& step) { std::ranges::for_each(step.outcomes, waive); }

}  // namespace ttrace
