#include <algorithm>
#include <cmath>

#include "checks/check.h"
#include "initialization.h"
#include "measure/scan.h"

namespace ttrace {
namespace {

bool ranks_hold_different_weights(const RunGraph& run) {
  return run.stages() > 1 || std::ranges::any_of(run.tensors(), [&](const Tensor* tensor) {
           return tensor->id.role == Role::weight && tensor->shards.size() < run.files().size();
         });
}

/// Whether one run has a module that the other has fused into a larger one, which draws its
/// weights.
bool is_drawn_by_other_modules(const CheckInput& in, const TensorId& weight) {
  return (in.reference.find_call(weight.module, 0) == nullptr) !=
         (in.candidate.find_call(weight.module, 0) == nullptr);
}

}  // namespace

/// Runs that were initialized apart differ through no bug, so only the way in which the weights
/// were drawn is checked. Weights that are partly wrong are a bug.
CheckResult check_same_weights(const CheckInput& in, Turn turn) {
  if (turn != Turn::same_weights || !in.is_first_step) return {};
  const auto angle_of = [](const ReplicaDifference& replica) { return replica.statistics.angle; };
  int random = 0;
  bool fused = false;
  std::vector<std::string> unrelated;
  for (const TensorResult& result : in.results.all) {
    if (result.id().role != Role::weight || !result.comparison) continue;
    // Of replicas that differ, one may be the reference's.
    const Statistics& s =
        std::ranges::min_element(result.comparison->replicas, {}, angle_of)->statistics;
    const bool failed = result.status == Status::failed;
    // Vectors often start constant, or nearly so, whatever the seed.
    if (result.tensor().shard_shape().size() < 2 || is_constant(in.executor, result.tensor()))
      continue;
    ++random;
    const bool permuted = std::abs(s.candidate_norm - s.reference_norm) < 1e-6 * s.reference_norm;
    if (!failed || !(s.angle >= 0.5) || permuted) continue;
    unrelated.push_back(parameter_name(result.id()));
    fused = fused || is_drawn_by_other_modules(in, result.id());
  }
  // With one seed, the first stage or expert draws what the reference does, and the others do not.
  const bool split = fused || ranks_hold_different_weights(in.candidate) ||
                     ranks_hold_different_weights(in.reference);
  if (unrelated.empty() || static_cast<double>(unrelated.size()) < (split ? 0.2 : 0.6) * random)
    return {};
  const bool late = in.reference.step() > 0;
  CheckResult checked = late ? CheckResult() : check_own_initialization(in);
  checked.incomparable =
      Evidence{"unrelated-weights",
               {{"unrelated", unrelated.size()}, {"total", random}, {"first", unrelated.front()}}};
  checked.remedy = late ? Remedy::isolate : Remedy::load_weights;
  return checked;
}

}  // namespace ttrace
