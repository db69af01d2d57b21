#include "ttrace/alter.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>

#include <cmath>

#include "ttrace/gradient_taps.h"

namespace ttrace {
namespace {

/// Noise is added this many elements at a time: it takes five FP32 temporaries on the device.
constexpr std::int64_t kNoisePiece = 1 << 22;

bool is_plain(const at::Tensor& tensor) {
  return tensor.layout() == at::kStrided && !tensor.key_set().has(c10::DispatchKey::Python) &&
         dtype_of(tensor.scalar_type());
}

/// Leaves out the rank and the call's index, so that replicas and recomputations get equal noise.
std::uint64_t seed_of(const Jitter& jitter, const Call& call, const TensorId& id) {
  const std::string key = call.module + "/" + std::to_string(id.step) + "/" +
                          std::to_string(call.microbatch) + "/" + std::string(to_string(id.role)) +
                          "/" + id.path;
  return checksum(std::as_bytes(std::span(key)), jitter.seed);
}

void add_noise(const at::Tensor& values, double min_amplitude, std::uint64_t seed) {
  const auto dtype = dtype_of(values.scalar_type());
  if (!dtype || !is_plain(values) || !is_floating(*dtype) || size_of(*dtype) == 1) return;
  const UnobservedGuard unobserved;
  const double amplitude = std::max(epsilon(*dtype), min_amplitude);
  const auto wide = *dtype == DType::f64 ? at::kDouble : at::kFloat;
  // A generator of its own leaves the job's random numbers as they are.
  const auto generator = at::detail::createCPUGenerator(seed);
  const auto pieces =
      values.is_contiguous() ? values.view(-1).split(kNoisePiece) : std::vector{values};
  for (const at::Tensor& piece : pieces) {
    const at::Tensor noise = at::empty(piece.sizes(), at::TensorOptions(wide))
                                 .uniform_(-amplitude, amplitude, generator)
                                 .to(piece.device());
    const at::Tensor exact = piece.to(wide);
    // Masks hold infinities and the dtype's lowest number, and must keep them.
    piece.copy_(exact.addcmul(exact, noise).where(exact.abs().lt(largest(*dtype) / 2), exact));
  }
}

at::Tensor unobserved_clone(const at::Tensor& tensor) {
  const at::DisableRecordFunctionGuard unobserved;
  return tensor.clone();
}

}  // namespace

void overwrite(const at::Tensor& target, const at::Tensor& values) {
  const UnobservedGuard unobserved;
  target.variable_data().copy_(values);
}

at::Tensor with_values(const at::Tensor& gradient, const at::Tensor& values, const Unwrap& unwrap) {
  at::Tensor copy = unobserved_clone(gradient);
  const at::Tensor local = to_local(copy, unwrap).tensor;
  const UnobservedGuard unobserved;
  overwrite(local, values.defined() ? values : local.new_zeros({}));
  return copy;
}

at::Tensor Alterations::jittered(const Call& call, const TensorId& id, const at::Tensor& output,
                                 Arithmetic arithmetic) const {
  if (!jitter_ || !output.is_floating_point()) return output;
  const auto amplitude = [&](bool backward) {
    if (arithmetic == Arithmetic::positions) return 0.0;
    // Ranks with different FP8 scales round differently, so the jitter is as large as that error.
    if (arithmetic == Arithmetic::quantized) return std::sqrt(3.0) * fp8_product_error(backward);
    return epsilon(jitter_->dtype);
  };
  const auto noisy = [unwrap = unwrap_](const at::Tensor& tensor, double width,
                                        std::uint64_t seed) {
    at::Tensor copy = unobserved_clone(tensor);
    add_noise(to_local(copy, unwrap).tensor, width, seed);
    return copy;
  };
  const auto seed = seed_of(*jitter_, call, id);
  at::Tensor copy = noisy(output, amplitude(false), seed);
  if (copy.grad_fn()) {
    before_node(copy, [noisy, width = amplitude(true), seed](at::Tensor& gradient) {
      gradient = noisy(gradient, width, ~seed);
    });
  }
  return copy;
}

at::Tensor Alterations::substitute(const Call& call, const TensorId& id,
                                   const at::Tensor& like) const {
  const RecordView* record = substitutes_ ? substitutes_->find(call, id) : nullptr;
  if (record == nullptr || !like.defined() || !is_plain(like) || like.numel() == 0 ||
      like.sizes() != record->shape) {
    return {};
  }
  // Gradients are replaced by copies. An expanded input or output cannot be written in place.
  if (!is_backward(id.role) && at::has_internal_overlap(like) == at::MemOverlap::Yes) return {};
  at::Tensor values = planned(*record, like);
  if (jitter_) add_noise(values, epsilon(jitter_->dtype), seed_of(*jitter_, call, id) + 1);
  return values;
}

at::Tensor Alterations::starting_values(const TensorId& id, const at::Tensor& like) const {
  const RecordView* record = substitutes_ ? substitutes_->find({}, id) : nullptr;
  const bool fits = record != nullptr && is_plain(like) && like.numel() > 0 &&
                    like.numel() == record->range.size() &&
                    at::has_internal_overlap(like) != at::MemOverlap::Yes;
  return fits ? planned(*record, like) : at::Tensor();
}

at::Tensor Alterations::planned(const RecordView& record, const at::Tensor& like) const {
  const UnobservedGuard unobserved;
  // NOLINTNEXTLINE(*-const-cast): torch has no read-only tensor, and this one is copied at once
  auto* bytes = const_cast<std::byte*>(substitutes_.value().values(record).data);
  return at::from_blob(bytes, like.sizes(), scalar_type_of(record.dtype))
      .to(like.options(), /*non_blocking=*/false, /*copy=*/true);
}

void load_weight(const Plan& plan, const std::string& name, const LocalTensor& parameter, int rank,
                 int world_size) {
  const at::Tensor& target = parameter.tensor;
  auto part = plan.weight(name, parameter.layout, target.sizes().vec(), rank, world_size);
  if (!part || target.numel() == 0) return;
  const UnobservedGuard unobserved;
  target.copy_(at::from_blob(part->bytes.data(), target.sizes(), scalar_type_of(part->dtype)));
}

}  // namespace ttrace
