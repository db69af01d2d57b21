#include "step_offset.h"

#include <algorithm>
#include <cmath>

#include "graph/settings.h"
#include "measure/measure.h"

namespace ttrace {
namespace {

std::optional<double> step_count(const RunGraph& run) {
  for (const Tensor* tensor : run.tensors()) {
    if (tensor->id.role != Role::update) continue;
    if (const auto count = settings_of(run, tensor->id).find("step")) return count;
  }
  return std::nullopt;
}

/// Whether a matrix that is being trained has the same norm in both, however it is sharded.
bool start_alike(const RunGraph& reference, const RunGraph& candidate) {
  Executor executor(1);
  for (const Tensor* ours : reference.tensors()) {
    if (ours->id.role != Role::weight || ours->shard_shape().size() < 2) continue;
    TensorId id = ours->id;
    id.step = candidate.step();
    const Tensor* theirs = candidate.find(id);
    const Tensor* update = reference.find(ours->id, Role::update);
    if (theirs == nullptr || update == nullptr ||
        !(ours->missing() + theirs->missing() + update->missing()).empty() ||
        norm_of(executor, *update, {}) == 0)
      continue;
    const double norm = norm_of(executor, *ours, {});
    return norm > 0 &&
           std::abs(norm_of(executor, *theirs, {}) - norm) <= epsilon(DType::f32) * norm;
  }
  return false;
}

}  // namespace

int find_step_offset(const Trace& reference, const std::vector<int>& steps, const Trace& candidate,
                     const Rules& rules) {
  if (steps.front() == 0 || candidate.steps().front() != 0) return 0;
  const RunGraph first(reference.open(steps.front()));
  const RunGraph theirs(candidate.open(0), &first, rules);
  const double count = step_count(theirs).value_or(1);
  const double by_count = steps.front() + count - step_count(first).value_or(NAN);
  if (count > 1 && by_count >= 0 && by_count <= steps.back()) return static_cast<int>(by_count);
  // A run that has lost its optimizer's state counts from the start, but has the weights.
  if (std::ranges::count(candidate.steps(), steps.front()) > 0) return 0;
  const auto found = std::ranges::find_if(
      steps, [&](int step) { return start_alike(RunGraph(reference.open(step)), theirs); });
  return found == steps.end() ? 0 : *found;
}

}  // namespace ttrace
