#include "ttrace/twin_taps.h"

namespace ttrace {

TwinTaps::TwinTaps() {
  for (const Leak& leak : twins::leaks()) inherited_ = coarser(inherited_, leak.precision);
}

ExactValues TwinTaps::values_of(Role role, const at::Tensor& tensor) {
  ExactValues exact = twins::values_of(tensor);
  exact.dtypes.precision = inherited_;
  // These are recorded as they are first used, and have their values from before the step.
  if (role == Role::weight || role == Role::buffer) return exact;
  const std::scoped_lock lock(mutex_);
  current_ = coarser(current_, twins::take_leaked_precision());
  exact.dtypes.precision = coarser(inherited_, current_);
  return exact;
}

void TwinTaps::begin_microbatch() {
  const std::scoped_lock lock(mutex_);
  current_ = DType::f64;
}

std::map<std::string, std::string> TwinTaps::facts() {
  std::map<std::string, std::string> facts = {{"exact", "1"}};
  for (const Leak& leak : twins::leaks())
    facts.emplace("leak:" + std::to_string(facts.size()), to_fact(leak));
  for (const LostDigits& lost : twins::take_lost_digits())
    facts.emplace("digits:" + std::to_string(facts.size()), to_fact(lost));
  return facts;
}

}  // namespace ttrace
