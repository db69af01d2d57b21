#pragma once

#include "align/comparison.h"

namespace ttrace {

/// Every way in which the candidate widens a tolerance: by its dtypes and ranks, or by differences
/// that were accepted earlier in the step. A bug could pay for its own tolerance with these, so
/// they all stand here, and `Tolerances` sees the candidate through nothing else.
class Allowances {
 public:
  /// The graphs must outlive it.
  Allowances(const RunGraph& reference, const RunGraph& candidate);

  /// Adds the allowances so far to what the reference alone has been through.
  [[nodiscard]] NoiseParameters widen(NoiseParameters reference, bool backward) const;

  // The candidate's dtypes.

  /// A stored tensor may differ by the rounding of the coarser run.
  [[nodiscard]] static DType storage_dtype(const TensorPair& pair) {
    return coarser(pair.reference->dtype(), pair.candidate->dtype());
  }
  /// The coarser of the dtypes in which the two optimizers keep a parameter.
  [[nodiscard]] DType master_dtype(const TensorId& parameter) const;
  /// Below FP16's normal range, an element's error is absolute. 0 if neither run has it in FP16.
  [[nodiscard]] static double subnormal_floor(const TensorPair& pair);
  /// The dtype of a table that the model's round-off never reaches, if both runs have it alike.
  [[nodiscard]] std::optional<DType> table_dtype(const Tensor& table) const;
  /// Jitter imitates FP8 only where the reference uses it.
  [[nodiscard]] bool voids_calibration() const {
    return candidate_->uses_fp8() && !reference_->uses_fp8();
  }
  /// The candidate is the reference with jitter. Its layouts are needed, however noisy it is.
  void add_jitter(DType dtype);

  // Differences that were accepted, and that later tensors inherit.

  void add_weight_drift(const Statistics& weight);
  void add_activation_error(const Statistics& activation, bool backward);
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

  /// The largest error of the forward pass. About this share of a kink's inputs may flip.
  [[nodiscard]] double forward_error() const { return forward_error_; }
  /// A gradient passed only because of a kink. Jittered runs need not have shown such jumps.
  void add_kink_jumps(const Statistics& gradient);
  /// A gradient at a kink passed anyway, but its jumps use up the margin for the worst row.
  void add_kink_row(const Statistics& gradient) { kink_row_ = std::max(kink_row_, gradient.row); }
  [[nodiscard]] double kink_row() const { return kink_row_; }
  void keep_jumps_of(const Allowances& previous_step) {
    shared_.jumps = previous_step.shared_.jumps;
  }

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
  /// An update inherits the error of the moment or gradient that it follows.
  [[nodiscard]] static double update_error(const Statistics* moment, double expected_error);

 private:
  const RunGraph* reference_;
  const RunGraph* candidate_;
  NoiseParameters shared_;  ///< By both passes. Its `dtype` is the jitter's.
  double backward_coherent_ = 0;
  double forward_error_ = 0;
  double kink_row_ = 0;
  bool isolated_ = true;
};

}  // namespace ttrace
