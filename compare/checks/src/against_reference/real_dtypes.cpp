#include <algorithm>

#include "checks/check.h"

namespace ttrace {
namespace {

DType digits_of(const Tensor* tensor) {
  return tensor != nullptr ? tensor->coarsest(&TwinDTypes::digits) : DType::f64;
}

/// The coarsest dtype whose round-off an ordinary check would allow in a pass.
DType allowed_in_pass(const CheckInput& in, bool backward) {
  const bool fp8 = in.reference.uses_fp8() || in.candidate.prevails_in_fp8();
  return fp8 ? DType::e5m2 : in.results.tolerances.real_dtype(backward);
}

DType allowed_digits(const CheckInput& in, const TensorResult& result) {
  const TensorId& id = result.id();
  const DType same = digits_of(&result.tensor());
  if (is_activation(id.role)) return coarser(same, allowed_in_pass(in, is_backward(id.role)));
  if (id.role == Role::gradient || id.role == Role::grad_norm) {
    const DType summed = in.candidate.info().reduces_in_16_bits ? DType::bf16 : DType::f64;
    return coarser(coarser(same, summed), in.results.tolerances.real_dtype(true));
  }
  // The dtype that lasting state is kept in has a check of its own. It may begin as a copy of the
  // gradient, or of a result of a model that is coarser as a whole.
  const DType kept = coarser(same, result.pair.candidate->real_dtype());
  if (id.role == Role::state) return coarser(kept, digits_of(in.candidate.find(id, Role::gradient)));
  const DType model = in.candidate.prevailing_dtype(false);
  return model != in.reference.prevailing_dtype(false) ? coarser(kept, model) : kept;
}

Finding coarse_tensor(const CheckInput& in, const TensorResult& result, DType allowed) {
  std::set<int> ranks;
  for (const Shard& shard : result.pair.candidate->shards) {
    if (epsilon(shard.record->twin.digits) > epsilon(allowed)) ranks.insert(shard.rank);
  }
  Finding finding = finding_on(result.id(), result.phase, std::vector(ranks.begin(), ranks.end()));
  if (result.tensor().call >= 0)
    finding.subject = finding.module = in.reference.module_of(in.reference.producer_of(result.tensor()));
  finding.cause = Cause::low_precision;
  finding.evidence = {Evidence{"coarser-digits", {{"tensor", result.id()},
                               {"candidate", digits_of(result.pair.candidate)},
                               {"reference", digits_of(&result.tensor())}}}};
  return finding;
}

/// For a cast whose result is computed with before any tensor is recorded.
std::vector<Finding> coarse_casts(const CheckInput& in, bool backward) {
  auto casts = in.candidate.info().casts;
  if (backward) {
    casts.clear();
    for (const DType dtype : in.candidate.info().backward_casts) casts[dtype] = "";
  }
  for (const auto& [dtype, module] : casts) {
    if (epsilon(dtype) <= epsilon(allowed_in_pass(in, backward))) continue;
    const std::string name = in.runs.rules.rename(module);
    return {{.module = name,
             .phase = backward ? Phase::backward : Phase::forward,
             .step = in.reference.step(),
             .ranks = in.candidate.ranks(),
             .cause = Cause::low_precision,
             .subject = name,
             .evidence = {Evidence{"coarser-cast", {{"dtype", dtype}}}}}};
  }
  return {};
}

}  // namespace

/// No cast changes a twin, so in exact mode the dtypes must show what the values show otherwise:
/// that the candidate passes a tensor through a coarser format than the reference does.
CheckResult check_real_dtypes(const CheckInput& in, Turn turn) {
  if (!in.results.tolerances.allowances.on_twins()) return {};
  std::vector<Finding> findings;
  for (const TensorResult& result : in.results.all) {
    // What comes after a difference is not the first fault.
    if (result.status == Status::failed) return {findings};
    if (result.status != Status::matched || turn_of(result) != turn) continue;
    const DType allowed = allowed_digits(in, result);
    if (epsilon(digits_of(result.pair.candidate)) <= epsilon(allowed)) continue;
    findings.push_back(coarse_tensor(in, result, allowed));
    if (is_activation(result.id().role)) break;
  }
  if (findings.empty() && (turn == Turn::forward || turn == Turn::backward))
    return {coarse_casts(in, turn == Turn::backward)};
  return {findings};
}

}  // namespace ttrace
