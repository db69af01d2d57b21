#include "tolerance/allowances.h"

#include <algorithm>
#include <cmath>

namespace ttrace {
namespace {

/// The most error that the loss is assumed to make of the model's output.
constexpr double kMaxLossError = 0.15;
constexpr double kJitterError = 0.05;

/// The error without the floor that `Statistics::error` may have under the reference's norm.
double unfloored_error(const Statistics& s) {
  return s.difference_norm == 0 ? 0 : s.difference_norm / s.reference_norm;
}

}  // namespace

Allowances::Allowances(const RunGraph& reference, const RunGraph& candidate)
    : reference_(&reference), candidate_(&candidate), shared_{.dtype = DType::f64} {}

NoiseParameters Allowances::widen(NoiseParameters reference, bool backward) const {
  NoiseParameters noise = shared_;
  // A cast inside a module counts only if the reference makes it. In the candidate, it is the bug.
  const DType ours = reference_->coarsest_dtype(backward);
  const DType theirs = candidate_->coarsest_dtype(backward);
  noise.dtype = coarser(coarser(coarser(ours, theirs), reference.dtype), shared_.dtype);
  noise.coherent = std::max(ours != theirs ? epsilon(coarser(ours, theirs)) / 4 : 0,
                            backward ? backward_coherent_ : 0);
  noise.depth = reference.depth;
  noise.reduction = reference.reduction;
  noise.ranks = std::max(reference.ranks, static_cast<int>(candidate_->files().size()));
  noise.quantized = candidate_->uses_fp8() ? fp8_product_error(backward) : reference.quantized;
  return noise;
}

std::optional<DType> Allowances::table_dtype(const Tensor& table) const {
  const Tensor* theirs = candidate_->find(table.id);
  if (theirs == nullptr || reference_->coarsest_dtype(false) != candidate_->coarsest_dtype(false))
    return std::nullopt;
  return storage_dtype({&table, theirs});
}

DType Allowances::master_dtype(const TensorId& parameter) const {
  DType dtype = DType::f64;
  for (const RunGraph* run : {reference_, candidate_}) {
    if (const Tensor* master = run->find(parameter, Role::master))
      dtype = coarser(dtype, master->dtype());
  }
  return dtype;
}

double Allowances::subnormal_floor(const TensorPair& pair) {
  const double scale = std::max(pair.reference->dtype() == DType::f16 ? 1.0 : 0.0,
                                pair.candidate->dtype() == DType::f16 ? pair.options.scale : 0.0);
  return scale * smallest_subnormal(DType::f16) / epsilon(DType::f16);
}

void Allowances::add_jitter(DType dtype) {
  shared_.dtype = dtype;
  shared_.inherited = kJitterError;
}

void Allowances::add_weight_drift(const Statistics& weight) {
  shared_.drift = std::max(shared_.drift, weight.error);
}

void Allowances::add_activation_error(const Statistics& activation, bool backward) {
  shared_.inherited = std::max(shared_.inherited, activation.error);
  if (!backward) forward_error_ = std::max(forward_error_, activation.error);
}

void Allowances::add_loss_error(const Statistics& logits) {
  const double absolute = logits.difference_norm / std::sqrt(static_cast<double>(logits.count));
  shared_.inherited = std::max(shared_.inherited, std::min(absolute, kMaxLossError));
}

void Allowances::add_gradient_factor(double factor, DType dtype) {
  if (int exponent = 0; std::frexp(factor, &exponent) != 0.5)
    backward_coherent_ = std::max(backward_coherent_, epsilon(dtype) / 4);
}

void Allowances::add_clipping_error(const Statistics& norm) {
  backward_coherent_ = std::max(backward_coherent_, norm.error / 2);
}

void Allowances::add_kink_jumps(const Statistics& gradient) {
  shared_.jumps = larger(shared_.jumps, {gradient.error, std::abs(gradient.gain), gradient.row});
}

double Allowances::share_of_movement(std::optional<double> worst_update, double expected_error) {
  constexpr double kOpposite = 2;
  return worst_update ? std::min((3 * *worst_update) + (10 * expected_error), kOpposite)
                      : kOpposite;
}

double Allowances::state_amplification(const Statistics* gradient) {
  if (gradient == nullptr || gradient->error == 0) return 2;
  const double cancellation = std::max(unfloored_error(*gradient) / gradient->error, 1.0);
  return 2 * cancellation * cancellation;
}

Noise Allowances::state_noise(const Statistics* gradient) {
  if (gradient == nullptr) return {};
  return Noise{gradient->error, std::abs(gradient->gain), gradient->row}.times(2);
}

double Allowances::update_error(const Statistics* moment, double expected_error) {
  return moment != nullptr ? unfloored_error(*moment) : expected_error;
}

}  // namespace ttrace
