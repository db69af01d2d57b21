#pragma once

#include "align/comparison.h"
#include "pair/correspondence.h"

namespace ttrace {

[[nodiscard]] constexpr bool is_forward(Role role) {
  return role == Role::input || role == Role::output;
}

/// How many ranks' rounded results a run may have added up on its way to a tensor, which has
/// `dtype`'s round-off.
[[nodiscard]] int summed_rank_count(const RunGraph& run, const Batches& batches, const TensorId& id,
                                    DType dtype);

/// Every way in which the candidate widens a tolerance: by its dtypes and ranks, or by differences
/// that were accepted earlier in the step. A bug could pay for its own tolerance with these, so
/// they all stand here with their caps, and `Tolerances` sees the candidate through nothing else.
class Allowances {
 public:
  /// `runs` must outlive it.
  explicit Allowances(const Correspondence& runs);

  /// Adds the allowances so far to what the reference alone has been through on its way to a
  /// tensor.
  [[nodiscard]] NoiseParameters widen(NoiseParameters reference, const TensorId& id) const;
  /// The same allowances but for one. Nothing if that one widens no tolerance.
  [[nodiscard]] std::optional<Allowances> without(Allowance allowance) const;

  // The candidate's dtypes.

  /// The candidate's dtype, as far as the tolerances allow for it. One that is coarser than the
  /// reference's counts only if the whole model computes in it. In a few modules, it is the bug.
  [[nodiscard]] DType candidate_dtype(bool with_backward) const;
  /// A stored tensor may differ by the rounding of the coarser run.
  [[nodiscard]] static DType storage_dtype(const TensorPair& pair) {
    return coarser(pair.reference->compared_in(), pair.candidate->compared_in());
  }
  /// The same for what a run starts from, which has had no twin until then.
  [[nodiscard]] DType starting_dtype(const TensorPair& pair) const;
  /// The coarser of the dtypes in which the two optimizers keep a parameter.
  [[nodiscard]] DType master_dtype(const TensorId& parameter) const;
  /// Below FP16's normal range, an element's error is absolute. 0 if neither run has it in FP16.
  [[nodiscard]] static double subnormal_floor(const TensorPair& pair);
  /// The dtype of a table that the model's round-off never reaches, if both runs have it alike.
  [[nodiscard]] std::optional<DType> table_dtype(const Tensor& table) const;
  /// Jitter imitates FP8 only where the reference uses it.
  [[nodiscard]] bool voids_calibration() const {
    return runs_->candidate.prevails_in_fp8() && !runs_->reference.uses_fp8();
  }
  /// The candidate is the reference with jitter. Its layouts are needed, however noisy it is.
  void add_jitter(DType dtype);

  // Exact mode, in which no dtype counts until a leak.

  [[nodiscard]] bool on_twins() const {
    return runs_->reference.info().exact && runs_->candidate.info().exact;
  }
  /// Whether the twins still have all their digits.
  [[nodiscard]] bool is_exact() const { return on_twins() && precision_ == DType::f64; }
  [[nodiscard]] DType precision() const { return precision_; }
  /// From here on, the twins of either run may have been rounded to this dtype.
  void lower_precision(DType dtype) { precision_ = coarser(precision_, dtype); }

  // Differences that were accepted, and that later tensors inherit.

  /// Drift has no cap here. Where it makes the bounds too wide, the verdict is no match.
  void add_weight_drift(const Statistics& weight);
  void add_inherited_error(const Statistics& activation);
  /// A softmax turns the absolute error of the logits into a relative one of their gradient.
  void add_loss_error(const Statistics& logits);
  /// A factor that is no power of two makes the two runs round the loss's constant differently.
  void add_gradient_factor(double factor, DType dtype);
  /// Clipping multiplies every gradient by the norm's error.
  void add_clipping_error(const Statistics& norm);
  /// An isolated run has passed its own tensors on for so long that errors travel as in any run.
  void leave_isolation() { isolated_ = false; }
  [[nodiscard]] bool is_isolated() const { return isolated_; }

  // Kinks: the gradient of a ReLU or a maximum jumps where round-off decides a tie in its input.

  void add_forward_error(const Statistics& activation);
  /// The largest error of the forward pass. About this share of a kink's inputs may flip.
  [[nodiscard]] double forward_error() const { return forward_error_; }
  /// A gradient passed only because of a kink, at which `expected` is the noise. Jittered runs need
  /// not have shown such jumps.
  void add_kink_jumps(const Statistics& gradient, const Noise& expected);
  /// A gradient at a kink passed anyway, but its jumps use up the margin for the worst row.
  void add_kink_row(const Statistics& gradient) { kink_row_ = std::max(kink_row_, gradient.row); }
  [[nodiscard]] double kink_row() const { return kink_row_; }
  /// The optimizer's state keeps what the gradients had.
  void keep_jumps_of(const Allowances& previous_step) { jumps_ = previous_step.jumps_; }

  // What a parameter's tensors inherit from each other. Null means that it was not compared.

  /// A weight keeps the difference that it had, and adds that of its update.
  [[nodiscard]] static double carried_difference(const Statistics* earlier) {
    return earlier != nullptr ? earlier->difference_norm : 0;
  }
  /// How much of a script's own change to a weight, such as an average, may differ between the
  /// runs: about as much as of the worst update. Without one, it may go the opposite way.
  [[nodiscard]] static double share_of_movement(std::optional<double> worst_update,
                                                double expected_error);
  /// Optimizer state is at most quadratic in the gradient, and so in that one's cancellation.
  [[nodiscard]] static double state_amplification(const Statistics* gradient);
  [[nodiscard]] static Noise state_noise(const Statistics* gradient);
  /// How far replicas may be from each other, once earlier tensors' were `earlier_gap` apart.
  [[nodiscard]] static double inherited_replica_gap(double earlier_gap, double expected_error);
  /// An update inherits the error of the moment or gradient that it follows.
  [[nodiscard]] static double update_error(const Statistics* moment, double expected_error);

 private:
  const Correspondence* runs_;
  std::optional<DType> jitter_;
  DType precision_ = DType::f64;
  bool counts_dtype_ = true;
  bool counts_ranks_ = true;
  double drift_ = 0;
  double inherited_ = 0;
  double loss_error_ = 0;
  double backward_coherent_ = 0;
  double forward_error_ = 0;
  Noise jumps_;
  double expected_jumps_ = 0;  ///< The errors of all kinks that were needed, added in squares.
  double kink_row_ = 0;
  bool isolated_ = true;
};

}  // namespace ttrace
