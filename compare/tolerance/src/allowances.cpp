#include "tolerance/allowances.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace ttrace {
namespace {

/// The most error that the loss is assumed to make of the model's output.
constexpr double kMaxLossError = 0.15;
constexpr double kJitterError = 0.05;
/// An error is inherited up to this many times what the reference's own path explains. Without a
/// cap, each layer's error would widen the next one's tolerance, and a fault could grow unseen.
constexpr double kMaxInherited = 3;
constexpr int kMaxSummedRanks = 256;

/// The error without the floor that `Statistics::error` may have under the reference's norm.
double unfloored_error(const Statistics& s) {
  return s.difference_norm == 0 ? 0 : s.difference_norm / s.reference_norm;
}

}  // namespace

int summed_rank_count(const RunGraph& run, const Batches& batches, const TensorId& id,
                      DType dtype) {
  // Only the ranks that share a microbatch take part in its activations.
  int count = batches.microbatches.empty()
                  ? 1
                  : static_cast<int>(batches.microbatches.front().stage_ranks.size());
  const Tensor* gradient = is_activation(id.role) ? nullptr : run.find(id, Role::gradient);
  // A sum over the data-parallel ranks adds nothing if it is made in a finer dtype.
  if (gradient != nullptr &&
      (epsilon(gradient->dtype()) >= epsilon(dtype) || run.info().reduces_in_16_bits))
    count *= batches.replicas;
  return std::min(count, kMaxSummedRanks);
}

Allowances::Allowances(const Correspondence& runs) : runs_(&runs) {}

DType Allowances::candidate_dtype(bool with_backward) const {
  const DType ours = runs_->reference.coarsest_dtype(with_backward);
  const DType theirs = runs_->candidate.coarsest_dtype(with_backward);
  if (!counts_dtype_) return ours;
  if (epsilon(theirs) <= epsilon(ours)) return theirs;
  return coarser(ours, runs_->candidate.prevailing_dtype(with_backward));
}

NoiseParameters Allowances::widen(NoiseParameters reference, const TensorId& id) const {
  const bool backward = !is_forward(id.role);
  NoiseParameters noise = reference;
  // A cast inside a module counts only if the reference makes it. In the candidate, it is the bug.
  const DType ours = runs_->reference.coarsest_dtype(backward);
  const DType theirs = candidate_dtype(backward);
  noise.dtype = coarser(coarser(reference.dtype, theirs), jitter_.value_or(theirs));
  noise.coherent = std::max(ours != theirs ? epsilon(coarser(ours, theirs)) / 4 : 0,
                            backward ? backward_coherent_ : 0);
  if (counts_dtype_ && runs_->candidate.prevails_in_fp8())
    noise.quantized = fp8_product_error(backward);
  if (on_twins()) {
    const bool fp8 = size_of(precision_) == 1;
    noise.dtype = fp8 ? DType::bf16 : precision_;
    noise.quantized = fp8 ? fp8_product_error(backward) : 0;
    noise.coherent = std::max(epsilon(noise.dtype) / 4, backward ? backward_coherent_ : 0);
  }
  if (counts_ranks_) {
    noise.ranks =
        std::max(noise.ranks,
                 summed_rank_count(runs_->candidate, runs_->samples.candidate, id, noise.dtype));
  }
  noise.drift = drift_;
  const double at_loss = backward ? loss_error_ : 0;
  const double cap = kMaxInherited * std::max(a_priori_noise(noise).error, at_loss);
  noise.inherited =
      jitter_ ? std::max(inherited_, kJitterError) : std::clamp(inherited_, at_loss, cap);
  if (backward) noise.jumps = jumps_;
  return noise;
}

std::optional<Allowances> Allowances::without(Allowance allowance) const {
  Allowances others = *this;
  bool counted = false;
  switch (allowance) {
    case Allowance::dtype:
      others.counts_dtype_ = false;
      counted = candidate_dtype(true) != others.candidate_dtype(true) || voids_calibration();
      break;
    case Allowance::ranks:
      others.counts_ranks_ = false;
      counted = runs_->candidate.files().size() > 1;
      break;
    case Allowance::drift: counted = std::exchange(others.drift_, 0) > 0; break;
    case Allowance::inherited_error:
      counted = std::exchange(others.inherited_, 0) + std::exchange(others.loss_error_, 0) > 0;
      break;
    case Allowance::kinks:
      counted = std::exchange(others.jumps_, {}).error + std::exchange(others.kink_row_, 0) > 0;
  }
  return counted ? std::optional(others) : std::nullopt;
}

std::optional<DType> Allowances::table_dtype(const Tensor& table) const {
  const Tensor* theirs = runs_->candidate.find(table.id);
  if (theirs == nullptr || on_twins() ||
      runs_->reference.coarsest_dtype(false) != candidate_dtype(false))
    return std::nullopt;
  return storage_dtype({&table, theirs});
}

DType Allowances::starting_dtype(const TensorPair& pair) const {
  if (!on_twins() || !is_floating(pair.reference->dtype())) return storage_dtype(pair);
  const DType ours = pair.reference->real_dtype();
  const DType theirs = pair.candidate->real_dtype();
  // A table that is computed in FP32 may differ in its last digit with its shape.
  return coarser(storage_dtype(pair),
                 ours != theirs ? coarser(ours, theirs) : finer(ours, DType::f32));
}

DType Allowances::master_dtype(const TensorId& parameter) const {
  DType dtype = DType::f64;
  for (const RunGraph* run : {&runs_->reference, &runs_->candidate}) {
    if (const Tensor* master = run->find(parameter, Role::master))
      dtype = coarser(dtype, master->rounded_to());
  }
  return dtype;
}

double Allowances::subnormal_floor(const TensorPair& pair) {
  const double scale = std::max(pair.reference->dtype() == DType::f16 ? 1.0 : 0.0,
                                pair.candidate->dtype() == DType::f16 ? pair.options.scale : 0.0);
  return scale * smallest_subnormal(DType::f16) / epsilon(DType::f16);
}

void Allowances::add_jitter(DType dtype) { jitter_ = dtype; }

void Allowances::add_weight_drift(const Statistics& weight) {
  drift_ = std::max(drift_, weight.error);
}

void Allowances::add_inherited_error(const Statistics& activation) {
  inherited_ = std::max(inherited_, activation.error);
}

void Allowances::add_forward_error(const Statistics& activation) {
  forward_error_ = std::max(forward_error_, activation.error);
}

void Allowances::add_loss_error(const Statistics& logits) {
  const double absolute = logits.difference_norm / std::sqrt(static_cast<double>(logits.count));
  loss_error_ = std::max(loss_error_, std::min(absolute, kMaxLossError));
}

void Allowances::add_gradient_factor(double factor, DType dtype) {
  if (int exponent = 0; std::frexp(factor, &exponent) != 0.5)
    backward_coherent_ = std::max(backward_coherent_, epsilon(dtype) / 4);
}

void Allowances::add_clipping_error(const Statistics& norm) {
  backward_coherent_ = std::max(backward_coherent_, norm.error / 2);
}

void Allowances::add_kink_jumps(const Statistics& gradient, const Noise& expected) {
  expected_jumps_ = std::hypot(expected_jumps_, expected.error);
  const double cap = kMaxInherited * expected_jumps_;
  jumps_ = larger(jumps_, {std::min(gradient.error, cap), std::min(std::abs(gradient.gain), cap),
                           std::min(gradient.row, 1.0)});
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

double Allowances::inherited_replica_gap(double earlier_gap, double expected_error) {
  // Replicas that have parted round differently from then on, as two runs do.
  return earlier_gap > 0 ? kMaxInherited * expected_error : 0;
}

double Allowances::update_error(const Statistics* moment, double expected_error) {
  return moment != nullptr ? unfloored_error(*moment) : expected_error;
}

}  // namespace ttrace
