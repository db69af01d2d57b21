#include <algorithm>

#include "checks/check.h"

namespace ttrace {

/// In 16 bits, a few tokens' scores tie, and a port may send those to other experts. Its router
/// cannot be given the reference's choices.
CheckResult check_port_routing(const CheckInput& in, Turn turn) {
  if (turn != Turn::same_random_draws || !in.runs.translation.is_port() ||
      in.results.tolerances.allowances.on_twins() ||
      epsilon(in.results.tolerances.dtype()) <= epsilon(DType::f32))
    return {};
  const auto first = std::ranges::find(in.results.all, Status::failed, &TensorResult::status);
  if (first == in.results.all.end() || first->phase != Phase::forward) return {};
  const std::string module = in.reference.module_of(in.reference.producer_of(first->tensor()));
  const auto routes = [&](const CallNode& call) {
    return call.module.ends_with(kTopkModule) && is_within(call.module, module);
  };
  const Statistics& s = first->statistics();
  if (std::ranges::none_of(in.reference.calls(), routes) || 4 * s.bad_rows > s.rows) return {};
  return {.incomparable = Evidence{
              "port-routing", {{"module", module}, {"differing", s.bad_rows}, {"rows", s.rows}}}};
}

}  // namespace ttrace
