#include "ttrace/alter.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>

#include <cmath>

#include "ttrace/gradient_taps.h"

namespace ttrace {
namespace {

/// Noise takes five wide copies of this many elements, on a device that the job may have filled.
constexpr std::int64_t kNoisePiece = 1 << 22;

bool is_plain(const at::Tensor& tensor) {
  return tensor.layout() == at::kStrided && !tensor.key_set().has(c10::DispatchKey::Python) &&
         dtype_of(tensor.scalar_type());
}

/// Neither the rank nor the call's index enters the seed: replicas and recomputations repeat it.
std::uint64_t seed_of(const Jitter& jitter, const Call& call, const TensorId& id) {
  const std::string key = call.module + "/" + std::to_string(id.step) + "/" +
                          std::to_string(call.microbatch) + "/" + std::string(to_string(id.role)) +
                          "/" + id.path;
  return checksum(std::as_bytes(std::span(key)), jitter.seed);
}

void add_noise(const at::Tensor& values, double least_reach, std::uint64_t seed) {
  const auto own = dtype_of(values.scalar_type());
  if (!own || !is_plain(values) || !is_floating(*own) || size_of(*own) == 1) return;
  const Unobserved unobserved;
  const double reach = std::max(epsilon(*own), least_reach);
  const auto wide = *own == DType::f64 ? at::kDouble : at::kFloat;
  // A generator of its own leaves the job's random numbers as they are.
  const auto generator = at::detail::createCPUGenerator(seed);
  const auto pieces =
      values.is_contiguous() ? values.view(-1).split(kNoisePiece) : std::vector{values};
  for (const at::Tensor& piece : pieces) {
    const at::Tensor noise = at::empty(piece.sizes(), at::TensorOptions(wide))
                                 .uniform_(-reach, reach, generator)
                                 .to(piece.device());
    const at::Tensor exact = piece.to(wide);
    // Masks hold infinities and the format's lowest number, and must keep them.
    piece.copy_(exact.addcmul(exact, noise).where(exact.abs().lt(largest(*own) / 2), exact));
  }
}

at::Tensor unseen_clone(const at::Tensor& tensor) {
  const at::DisableRecordFunctionGuard unseen;
  return tensor.clone();
}

}  // namespace

void overwrite(const at::Tensor& target, const at::Tensor& values) {
  const Unobserved unobserved;
  target.variable_data().copy_(values);
}

at::Tensor with_values(const at::Tensor& gradient, const at::Tensor& values, const Unwrap& unwrap) {
  at::Tensor copy = unseen_clone(gradient);
  const at::Tensor local = localize(copy, unwrap).tensor;
  const Unobserved unobserved;
  overwrite(local, values.defined() ? values : local.new_zeros({}));
  return copy;
}

at::Tensor Alterations::jittered(const Call& call, const TensorId& id, const at::Tensor& output,
                                 Arithmetic arithmetic) const {
  if (!jitter_ || !output.is_floating_point()) return output;
  const auto reach = [&](bool backward) {
    if (arithmetic == Arithmetic::positions) return 0.0;
    // Ranks that pick their own scales round on another grid, which no small jitter imitates.
    if (arithmetic == Arithmetic::quantized) return std::sqrt(3.0) * fp8_product_error(backward);
    return epsilon(jitter_->format);
  };
  const auto noisy = [unwrap = unwrap_](const at::Tensor& tensor, double size, std::uint64_t seed) {
    at::Tensor copy = unseen_clone(tensor);
    add_noise(localize(copy, unwrap).tensor, size, seed);
    return copy;
  };
  const auto seed = seed_of(*jitter_, call, id);
  at::Tensor copy = noisy(output, reach(false), seed);
  if (copy.grad_fn()) {
    change_gradient(copy, [noisy, size = reach(true), seed](const at::Tensor& gradient) {
      return noisy(gradient, size, ~seed);
    });
  }
  return copy;
}

at::Tensor Alterations::substitute(const Call& call, const TensorId& id,
                                   const at::Tensor& like) const {
  const Entry* record = substitutes_ ? substitutes_->find(call, id) : nullptr;
  if (record == nullptr || !like.defined() || !is_plain(like) || like.numel() == 0 ||
      like.sizes() != record->shape) {
    return {};
  }
  // Gradients are replaced by copies. An expanded input or output cannot be written in place.
  if (!is_backward(id.role) && at::has_internal_overlap(like) == at::MemOverlap::Yes) return {};
  const Unobserved unobserved;
  // NOLINTNEXTLINE(*-const-cast): torch has no read-only tensor, and this one is copied at once
  auto* bytes = const_cast<std::byte*>(substitutes_->values(*record).data);
  at::Tensor values = at::from_blob(bytes, like.sizes(), scalar_type_of(record->dtype))
                          .to(like.options(), /*non_blocking=*/false, /*copy=*/true);
  if (jitter_) add_noise(values, epsilon(jitter_->format), seed_of(*jitter_, call, id) + 1);
  return values;
}

void load_weight(const Plan& plan, const std::string& name, const Local& parameter, int rank,
                 int world_size) {
  const at::Tensor& target = parameter.tensor;
  auto part = plan.weight(name, parameter.layout, target.sizes().vec(), rank, world_size);
  if (!part || target.numel() == 0) return;
  const Unobserved unobserved;
  target.copy_(at::from_blob(part->bytes.data(), target.sizes(), scalar_type_of(part->dtype)));
}

}  // namespace ttrace
