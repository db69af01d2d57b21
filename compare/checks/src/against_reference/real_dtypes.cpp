#include <algorithm>

#include "checks/check.h"

namespace ttrace {
namespace {

using TwinField = DType TwinDTypes::*;

/// The coarsest dtype whose round-off an ordinary check would allow in the tensor.
DType allowed_lineage(const CheckInput& in, const TensorResult& result) {
  const Tensor& ours = result.tensor();
  if (in.reference.is_table(ours) && ours.real_dtype() == result.pair.candidate->real_dtype() &&
      in.reference.prevailing_dtype(false) == in.candidate.prevailing_dtype(false))
    return ours.real_dtype();
  if (in.reference.uses_fp8() || in.candidate.prevails_in_fp8()) return DType::e5m2;
  const bool forward = is_forward(ours.id.role);
  const bool sums_coarsely = !is_activation(ours.id.role) && in.candidate.info().reduces_in_16_bits;
  return coarser(in.results.tolerances.real_dtype(!forward),
                 sums_coarsely ? DType::bf16 : DType::f32);
}

/// Lasting state must also keep the digits of its own dtype, which has a check of its own. It may
/// begin as a copy of the gradient, or of a result of a model that is coarser as a whole.
DType allowed_digits(const CheckInput& in, const TensorResult& result) {
  const TensorId& id = result.id();
  const DType kept = result.pair.candidate->real_dtype();
  if (id.role != Role::state && id.role != Role::master && id.role != Role::buffer)
    return coarser(kept, allowed_lineage(in, result));
  const Tensor* gradient = id.role == Role::state ? in.candidate.find(id, Role::gradient) : nullptr;
  if (gradient != nullptr) return coarser(kept, gradient->coarsest(&TwinDTypes::digits));
  const DType model = in.candidate.prevailing_dtype(false);
  return model != in.reference.prevailing_dtype(false) ? coarser(kept, model) : kept;
}

std::optional<Finding> coarser_than(DType allowed, const CheckInput& in, const TensorResult& result,
                                    TwinField field) {
  const DType ours = result.tensor().coarsest(field);
  std::set<int> ranks;
  for (const Shard& shard : result.pair.candidate->shards) {
    if (epsilon(shard.record->twin.*field) > epsilon(coarser(allowed, ours)))
      ranks.insert(shard.rank);
  }
  if (ranks.empty()) return std::nullopt;
  Finding finding = finding_on(result.id(), result.phase, std::vector(ranks.begin(), ranks.end()));
  if (result.tensor().call >= 0)
    finding.subject = finding.module =
        in.reference.module_of(in.reference.producer_of(result.tensor()));
  finding.cause = Cause::low_precision;
  finding.evidence = {Evidence{"coarser-digits",
                               {{"tensor", result.id()},
                                {"candidate", result.pair.candidate->coarsest(field)},
                                {"reference", ours}}}};
  return finding;
}

}  // namespace

/// No cast changes a twin, so in exact mode the dtypes must show what the values show otherwise:
/// that the candidate passes a tensor through a coarser format than the reference does.
CheckResult check_real_dtypes(const CheckInput& in, Turn turn) {
  if (!in.results.tolerances.allowances.on_twins()) return {};
  std::vector<Finding> rounded;
  std::optional<Finding> first_tainted;
  for (const TensorResult& result : in.results.all) {
    if (result.status == Status::failed) break;  // What comes after it is not the first fault.
    if (result.status != Status::matched || turn_of(result) != turn) continue;
    if (!first_tainted)
      first_tainted = coarser_than(allowed_lineage(in, result), in, result, &TwinDTypes::lineage);
    if (is_activation(result.id().role)) continue;
    if (auto finding = coarser_than(allowed_digits(in, result), in, result, &TwinDTypes::digits))
      rounded.push_back(std::move(*finding));
  }
  // Clipping takes one gradient's lineage to all, but not its digits.
  if (rounded.empty() && first_tainted) rounded.push_back(std::move(*first_tainted));
  return {std::move(rounded)};
}

}  // namespace ttrace
