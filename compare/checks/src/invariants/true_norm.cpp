#include <cmath>

#include "graph/settings.h"
#include "replicas.h"

namespace ttrace {
namespace {

double squared_norm(Executor& executor, const Tensor& gradient) {
  if (const auto whole = assemble(gradient.shards, {}); whole && whole->replica_count() == 1)
    return std::pow(norm_of(executor, gradient, {}), 2);
  double squares = 0;
  for (const Shard& shard : without_repeats(gradient.shards)) {
    if (shard.record->range.size() > 0)
      squares += std::pow(compare_shards(executor, shard, shard).reference_norm, 2);
  }
  return squares;
}

}  // namespace

/// The norm by which a step clips must be that of all its gradients, each counted once.
CheckResult check_true_norm(const CheckInput& in, Turn turn) {
  // torch's own norm of 2^27 numbers in FP32 is 1.4% low.
  constexpr double kLimit = 0.03;
  const RunGraph& run = in.candidate;
  const Tensor* norm =
      turn == Turn::true_norm ? run.find({.step = run.step(), .role = Role::grad_norm}) : nullptr;
  if (norm == nullptr || !norm->missing().empty() || run.info().outside_parameters > 0 ||
      !run.info().patterns.empty() || in.runs.rules.ignores(norm->id) ||
      run.find({.step = run.step(), .call = 1, .role = Role::grad_norm}) != nullptr)
    return {};
  double squares = 0;
  std::set<double> clipped_to;
  for (const Tensor* gradient : run.tensors()) {
    if (gradient->id.role != Role::gradient) continue;
    const OptimizerSettings settings = settings_of(run, gradient->id);
    const auto limit = settings.find("max_grad_norm");
    if (!limit || !gradient->missing().empty()) return {};
    clipped_to.insert(settings.find("clips_in_step") ? INFINITY : *limit);
    squares += squared_norm(in.executor, *gradient);
  }
  const double actual = std::sqrt(squares) / run.info().loss_scale.value_or(1);
  if (clipped_to.size() != 1 || !std::isnormal(actual)) return {};
  for (const Shard& shard : norm->shards) {
    double used = 0;
    widen(shard.values(), {&used, 1});
    const double factor = std::min(used, *clipped_to.begin()) / actual;
    if (!(std::abs(factor - 1) > kLimit)) continue;
    Finding finding = finding_on(norm->id, Phase::optimizer, norm->ranks());
    finding.cause = Cause::scale;
    finding.factor = factor;
    finding.evidence = {Evidence{"false-norm", {{"factor", factor}}}};
    return {{finding}};
  }
  return {.tested = 1};
}

}  // namespace ttrace
