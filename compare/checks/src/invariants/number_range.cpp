#include <algorithm>
#include <cmath>

#include "measure/scan.h"
#include "replicas.h"

namespace ttrace {
namespace {

/// Minus infinity is how logits and scores are masked.
bool has_overflowed(const Tensor& tensor) {
  std::vector<double> values;
  for (const Shard& shard : tensor.shards) {
    if (shard.record->sketch && tensor.id.role != Role::output) return true;
    values.resize(static_cast<std::size_t>(shard.record->kept_elements()));
    widen(shard.values(), values);
    const auto is_lost = [&](double value) {
      return tensor.id.role == Role::output ? !(value < INFINITY) : !std::isfinite(value);
    };
    if (std::ranges::any_of(values, is_lost)) return true;
  }
  return false;
}

/// Whether a typical element of an FP16 gradient has only a bit or two left.
bool is_flushed(const CheckInput& in, const Tensor& tensor) {
  if (!is_backward(tensor.id.role) || tensor.real_dtype() != DType::f16) return false;
  double rms = 0;
  for (const Shard& shard : tensor.shards) {
    if (shard.record->range.size() > 0)
      rms = std::max(rms, compare_shards(in.executor, shard, shard).reference_rms());
  }
  // Zero is no sign of it further in, where a layer may start at zero.
  const bool is_first =
      in.candidate.call(tensor.call).parent < 0 && tensor.id.role == Role::output_grad;
  return (rms > epsilon(DType::f32) * smallest_subnormal(DType::f16) || is_first) &&
         rms < 2 * smallest_subnormal(DType::f16);
}

}  // namespace

/// No tensor may overflow, or be flushed to zero. Only the first that is lost is a finding.
CheckResult check_number_range(const CheckInput& in, Turn turn) {
  CheckResult checked;
  if (turn != Turn::number_range) return checked;
  const RunGraph& run = in.candidate;
  for (const Tensor* tensor : run.tensors()) {
    const TensorId& id = tensor->id;
    if (id.role == Role::input || id.role == Role::buffer || is_pseudo_module(id.module) ||
        !is_floating(tensor->dtype()) || !tensor->missing().empty() || in.runs.rules.ignores(id))
      continue;
    ++checked.tested;
    const bool overflows = !is_finite(in.executor, *tensor) && has_overflowed(*tensor);
    if (!overflows && !is_flushed(in, *tensor)) continue;
    if (overflows && phase_of(*tensor) > Phase::forward && run.info().first_loss_scale)
      return {.incomparable = Evidence{"scale-too-high", {{"step", id.step}, {"tensor", id}}}};
    Finding& finding =
        checked.findings.emplace_back(finding_on(id, phase_of(*tensor), tensor->ranks()));
    if (tensor->call >= 0)
      finding.subject = finding.module = run.module_of(run.producer_of(*tensor));
    finding.cause = overflows ? Cause::non_finite : Cause::zeros;
    finding.evidence = {overflows ? Evidence{"overflows", {{"tensor", id}}}
                                  : Evidence{"flushed", {{"tensor", id}}}};
    break;
  }
  return checked;
}

}  // namespace ttrace
