#include "checks/check.h"

namespace ttrace {
namespace {

/// In an isolated run, an activation also matters if the run did not go on with the right values.
bool spoils_isolation(const TensorResult& result) {
  const bool garbled = result.comparison &&
                       result.pair.candidate->shards.front().record->replaced &&
                       !result.was_substituted();
  return result.tensor().call >= 0 &&
         (result.status == Status::failed || result.status == Status::missing || garbled);
}

}  // namespace

/// Each tensor must be within its tolerance of the reference.
CheckResult check_values(const CheckInput& in, Turn turn) {
  CheckResult checked;
  for (const TensorResult& result : in.results.all) {
    if (turn == Turn::isolation ? in.isolated && spoils_isolation(result)
                                : result.status == Status::failed && turn_of(result) == turn) {
      checked.differing.push_back(&result);
    }
  }
  return checked;
}

}  // namespace ttrace
