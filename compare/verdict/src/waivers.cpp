#include <algorithm>

#include "verdict/exemptions.h"

namespace ttrace {
namespace {

template <typename Wanted>
std::vector<Exemption> waive(const TensorResults& results, Wanted wanted) {
  std::vector<Exemption> exempt;
  for (const TensorResult& result : results.all) {
    if ((result.status == Status::failed || result.status == Status::missing) && wanted(result))
      exempt.push_back({result.index(), Status::waived, Evidence{"after-waiver"}});
  }
  return exempt;
}

/// Past the end if there is none.
template <typename Wanted>
std::size_t first_index(const CheckInput& in, Wanted wanted) {
  return static_cast<std::size_t>(std::ranges::find_if(in.results.all, wanted) -
                                  in.results.all.begin());
}

/// The first activation that a module's own tensors can have changed. Those of a module that is
/// never called may be used by the code of any module around it.
std::size_t first_use(const CheckInput& in, std::string module) {
  while (!module.empty() && in.reference.find_call(module, 0) == nullptr) {
    const auto dot = module.rfind('.');
    module.resize(dot == std::string::npos ? 0 : dot);
  }
  const CallNode* call = in.reference.find_call(module, 0);
  return first_index(in, [&](const TensorResult& result) {
    if (result.tensor().call < 0) return result.phase != Phase::setup;
    const CallNode& own = in.reference.call(result.tensor().call);
    if (call == nullptr || is_backward(result.id().role)) return true;
    if (result.id().role == Role::output) return own.depth_after > call->depth_before;
    return &own > call;  // Calls are listed in the order of entry.
  });
}

/// Padding changes nothing until an activation has it too, as the logits have a vocabulary's.
bool is_padded_output(const CheckInput& in, const TensorResult& result) {
  if (result.id().role != Role::output || !result.comparison) return false;
  const Alignment alignment = in.alignment(result);
  return !alignment.reference.empty() && !alignment.candidate.empty() &&
         in.results.layouts.differ_by_padding(alignment.reference.front().shape,
                                              alignment.candidate.front().shape);
}

/// From this index on, all results may depend on the finding. `own` is its tensor's, or null.
std::size_t first_downstream(const CheckInput& in, const Finding& finding,
                             const TensorResult* own) {
  const std::size_t end = in.results.all.size();
  if (finding.cause == Cause::unmasked_padding) {
    const auto padded = first_index(in, [&](const auto& r) { return is_padded_output(in, r); });
    if (padded < end) return padded;
  }
  const Role role = own != nullptr ? own->id().role : Role::weight;
  if (own != nullptr && is_activation(role)) {
    return std::min(own->index(), first_index(in, [](const TensorResult& result) {
                      return result.tensor().call >= 0 && result.status == Status::failed;
                    }));
  }
  if (finding.phase == Phase::setup || role == Role::weight || role == Role::buffer) {
    std::size_t first = first_use(in, finding.module);
    // A tied weight is stored under one of its names, and used under all.
    for (const auto& [alias, name] : in.reference.info().aliases) {
      if (name == finding.subject) first = std::min(first, first_use(in, alias));
    }
    return first;
  }
  // Clipping passes one gradient's fault on to all.
  const auto norm = first_index(in, [](const TensorResult& result) {
    return result.id().role == Role::grad_norm && result.status == Status::failed;
  });
  if (norm < end || !finding.subject.empty()) return norm;
  return first_index(in, [](const TensorResult& result) { return result.phase > Phase::backward; });
}

}  // namespace

std::vector<Exemption> downstream_of(const CheckInput& in, const Finding& waived) {
  const TensorResult* own = waived.tensor ? in.results.find(*waived.tensor) : nullptr;
  const std::size_t first = first_downstream(in, waived, own);
  const bool of_parameter = own != nullptr && !is_activation(own->id().role);
  const bool dropped =
      waived.cause == Cause::never_ran && waived.phase == Phase::setup && !waived.module.empty();
  return waive(in.results, [&](const TensorResult& result) {
    const TensorId& id = result.id();
    return result.index() >= first || (dropped && is_within(id.module, waived.module)) ||
           (of_parameter && !is_activation(id.role) &&
            parameter_name(id) == parameter_name(own->id()));
  });
}

std::vector<Exemption> all_differing(const TensorResults& results) {
  return waive(results, [](const TensorResult&) { return true; });
}

}  // namespace ttrace
