#include "checks/check.h"
#include "measure/scan.h"

namespace ttrace {
namespace {

std::optional<Evidence> overflowed_gradient(const CheckInput& in) {
  for (const TensorResult& result : in.results.all) {
    const TensorId& id = result.id();
    if (result.phase == Phase::forward && result.status == Status::failed) break;
    if (id.role == Role::gradient && !is_finite(in.executor, result.tensor()))
      return Evidence{"reference-overflows", {{"step", id.step}, {"tensor", id}}};
  }
  return std::nullopt;
}

std::optional<Evidence> nan_output(const CheckInput& in) {
  const TensorResult* largest = nullptr;
  for (const TensorResult& result : in.results.all) {
    if (result.status == Status::failed) return std::nullopt;
    if (result.id().role == Role::output && result.comparison &&
        is_floating(result.tensor().dtype()) &&
        in.reference.call(result.tensor().call).parent < 0 &&
        result.statistics().count > (largest != nullptr ? largest->statistics().count : 0)) {
      largest = &result;
    }
  }
  if (largest == nullptr || largest->statistics().reference_norm > 0 ||
      !is_all_nan(in.executor, largest->tensor())) {
    return std::nullopt;
  }
  return Evidence{"reference-is-nan", {{"step", largest->id().step}, {"tensor", largest->id()}}};
}

}  // namespace

/// NaN matches NaN, so a reference that is not finite would match whatever led up to it.
CheckResult check_finite_reference(const CheckInput& in, Turn turn) {
  if (turn != Turn::finite_reference) return {};
  const auto overflow = overflowed_gradient(in);
  return {.incomparable = overflow ? overflow : nan_output(in)};
}

}  // namespace ttrace
