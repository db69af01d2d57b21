#include "checks/check.h"
#include "measure/scan.h"

namespace ttrace {

/// Gradients that are stored in FP32 must not have been summed in a 16-bit dtype. That error hides
/// in the round-off of a BF16 model, but the missing digits show.
CheckResult check_reduction_dtype(const CheckInput& in, Turn turn) {
  if (turn != Turn::reduction_dtype || in.runs.samples.candidate.microbatches.size() < 2 ||
      in.candidate.info().reduces_in_16_bits ||
      in.reference.coarsest_dtype(false) != in.candidate.coarsest_dtype(false)) {
    return {};
  }
  std::vector<std::pair<const TensorResult*, DType>> rounded;
  std::size_t telling = 0;
  for (const TensorResult& result : in.results.all) {
    if (result.id().role != Role::gradient || !result.comparison || result.of_expert ||
        result.statistics().effective_rows < 32 || narrower_dtype(in.executor, result.tensor()))
      continue;
    ++telling;
    const auto dtype = narrower_dtype(in.executor, *result.pair.candidate);
    // A sum of a few BF16 numbers often has no more digits than FP16 holds.
    if (dtype && epsilon(*dtype) >= epsilon(in.results.tolerances.real_dtype(true)))
      rounded.emplace_back(&result, *dtype);
  }
  // One gradient may have had a single term, as when only one microbatch used its module.
  if (2 * rounded.size() <= telling) return {};
  const bool all = telling > 1 && rounded.size() == telling;
  std::vector<Finding> findings;
  for (const auto& [result, dtype] : std::span(rounded).first(all ? 1 : rounded.size())) {
    Finding& finding =
        findings.emplace_back(finding_on(result->id(), Phase::gradients, *result->comparison));
    finding.cause = Cause::low_precision;
    finding.evidence = {Evidence{
        "coarse-reduction",
        {{"all", all}, {"stored", result->pair.candidate->real_dtype()}, {"digits", dtype}}}};
    if (!all) continue;
    finding.subject = finding.module = "";
    finding.tensors = static_cast<int>(telling);
  }
  return {std::move(findings)};
}

}  // namespace ttrace
