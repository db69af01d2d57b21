#include "checks/check.h"
#include "measure/scan.h"

namespace ttrace {

/// If the framework is set to sum the replicas' gradients in FP32, they have more digits than 16
/// bits hold.
CheckResult check_promised_digits(const CheckInput& in, Turn turn) {
  const RunGraph& run = in.candidate;
  if (turn != Turn::number_range || !run.info().reduces_in_fp32 || in.batches.replicas < 2)
    return {};
  constexpr std::int64_t kMinElements = 256;  // A few sums may be short by chance.
  std::int64_t tested = 0;
  int rounded = 0;
  const DType terms = run.coarsest_dtype(false);
  for (const Tensor* tensor : run.tensors()) {
    // An expert's gradient may have a single term.
    if (tensor->id.role != Role::gradient || !tensor->missing().empty() ||
        run.is_expert(tensor->id) || in.runs.rules.ignores(tensor->id) ||
        element_count(tensor->shard_shape()) < kMinElements)
      continue;
    ++tested;
    // A sum of a few BF16 numbers often has no more digits than FP16 holds.
    const auto digits = narrower_dtype(in.executor, *tensor);
    rounded += static_cast<int>(digits && (digits == DType::bf16 || terms != DType::bf16));
  }
  if (2 * rounded <= tested) return {.tested = tested};
  return {{Finding{.phase = Phase::gradients,
                   .step = run.step(),
                   .ranks = run.ranks(),
                   .cause = Cause::low_precision,
                   .evidence = {Evidence{"broken-fp32-sum", {{"count", rounded}}}}}}};
}

}  // namespace ttrace
