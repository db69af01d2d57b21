#include "verdict/exemptions.h"

namespace ttrace {
namespace {

/// The nearest call, from this one outwards, whose boundary was compared, if that matches.
const CallNode* matching_enclosure(const CheckInput& in, int call, bool backward) {
  for (; call >= 0; call = in.reference.call(call).parent) {
    bool seen = false;
    for (const Tensor* tensor : in.reference.call(call).tensors) {
      if (backward ? !is_backward(tensor->id.role) : tensor->id.role != Role::output) continue;
      const Status status = in.results.all[tensor->index].status;
      if (status == Status::failed) return nullptr;
      seen |= status == Status::matched;
    }
    if (seen) return &in.reference.call(call);
  }
  return nullptr;
}

bool all_gradients_match(const TensorResults& results) {
  bool seen = false;
  for (const TensorResult& result : results.all) {
    if (result.id().role != Role::gradient || result.status == Status::excused) continue;
    if (result.status != Status::matched) return false;
    seen = true;
  }
  return seen;
}

std::optional<Evidence> excuse(const CheckInput& in, const TensorResult& result) {
  const TensorId& id = result.id();
  if (is_activation(id.role) || id.role == Role::buffer) {
    int call = id.role == Role::buffer ? 0 : result.tensor().call;
    if (leaves_call(id.role) && in.reference.call(call).parent >= 0)
      call = in.reference.call(call).parent;
    // The model's own results are inside nothing.
    if (id.role == Role::output && call == result.tensor().call) return std::nullopt;
    if (const CallNode* around = matching_enclosure(in, call, is_backward(id.role)))
      return Evidence{"boundary-matches", {{"module", around->module}}};
  } else if (id.role == Role::grad_norm) {
    if (all_gradients_match(in.results)) return Evidence{"gradients-match"};
  } else if (id.role == Role::gradient && result.pair.candidate == nullptr) {
    const auto& layouts = in.results.layouts.by_parameter;
    const auto known = layouts.find(parameter_name(id));
    if (known != layouts.end() &&
        norm_of(in.executor, result.tensor(), known->second.reference) == 0)
      return Evidence{"zero-in-reference"};
  } else if (id.role == Role::state) {
    const Tensor* update = in.reference.find(id, Role::update);
    if (update != nullptr && in.results.all[update->index].status == Status::matched)
      return Evidence{"update-matches"};
  }
  return std::nullopt;
}

}  // namespace

std::vector<Exemption> harmlessly_missing(const CheckInput& in) {
  std::vector<Exemption> exempt;
  for (const TensorResult& result : in.results.all) {
    // Two implementations may apply a top-k or a dropout at different points of one module.
    const bool moved = result.status == Status::failed && is_pseudo_module(result.id().module) &&
                       result.id().role == Role::input;
    const auto why = result.status == Status::missing || moved ? excuse(in, result) : std::nullopt;
    if (!why) continue;
    exempt.push_back(
        {result.index(), Status::excused,
         Evidence{"excused",
                  {{"reason", moved ? Evidence{"differs"} : result.reason}, {"excuse", *why}}}});
  }
  return exempt;
}

}  // namespace ttrace
