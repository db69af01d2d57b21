#pragma once

#include "aligner.h"
#include "ttrace/calibration.h"

namespace ttrace {

/// The coarsest format of a run's forward pass, or of its whole step, FP8 aside.
[[nodiscard]] DType coarsest_format(const Catalog& catalog, bool with_backward);

[[nodiscard]] bool uses_fp8(const Catalog& catalog);

using LimitsOf = std::function<Tolerance(const Statistics&)>;

/// Applies the error model to the tensors of one step.
class Tolerances {
 public:
  Tolerances(const Catalog& reference, const Catalog& candidate, const SampleMap& samples,
             const std::optional<Calibration>& plain, const std::optional<Calibration>& isolated,
             const Margins& margins);

  [[nodiscard]] DType format() const { return backward_.format; }
  [[nodiscard]] bool calibrated() const;

  /// For what is given and not computed: it may differ by a change of format alone.
  [[nodiscard]] static LimitsOf given(DType reference, DType candidate);
  /// For a sum of parts that have been judged: the triangle inequality bounds its difference.
  [[nodiscard]] static LimitsOf bounded(double difference_norm, DType reference, DType candidate);

  /// `amplification` is for a tensor that is a power of a gradient, or mostly cancellation.
  /// `least` is noise that is known to reach it.
  [[nodiscard]] LimitsOf computed(const Tensor& tensor, double amplification = 1,
                                  const Noise& least = {}) const;
  /// For the norm of `count` gradient elements that are off by `error`, and bound its error.
  [[nodiscard]] LimitsOf norm(const Tensor& tensor, double error, std::int64_t count) const;
  /// For the elements of an update whose gradients agree within `agreement()`. `looseness` is the
  /// relative error that its gradient and the rounding of its weight add.
  [[nodiscard]] LimitsOf update(const Tensor& tensor, double looseness) const;
  /// Widens the limits of a gradient that has passed a kink, given the error of the forward pass.
  [[nodiscard]] LimitsOf kinked(LimitsOf limits, double forward_error) const;
  [[nodiscard]] double agreement() const;
  /// The a priori error of a gradient.
  [[nodiscard]] double expected_error() const;

  /// For a candidate that is the reference itself, jittered. Its layout is to be found, however
  /// much noise the model makes of the jitter.
  void expect_jitter(DType format);

  // What has been seen and accepted widens the a priori limits of what follows from it.
  void note_drift(double relative) {
    forward_.drift = backward_.drift = std::max(forward_.drift, relative);
  }
  void note_error(double relative);
  /// A few elements have jumped at a kink, which jittered runs need not have shown.
  void note_jumps(const Statistics& statistics);
  /// A jump too small to exceed the a priori limits still uses up their margin for the worst row.
  void note_row_at_kink(double row) { row_at_kinks_ = std::max(row_at_kinks_, row); }
  void learn_from(const Tolerances& earlier) {
    forward_.jumps = backward_.jumps = earlier.backward_.jumps;
  }
  /// From here on, errors travel as in a plain run.
  void leave_isolation() { calibration_ = plain_; }
  /// From here on, all elements of a tensor may share this error.
  void note_coherent(double relative) {
    backward_.coherent = std::max(backward_.coherent, relative);
  }

 private:
  [[nodiscard]] std::optional<Noise> measured(const TensorId& id) const;

  [[nodiscard]] std::optional<DType> format_of_table(const Tensor& tensor) const;

  const Catalog& reference_;
  const Catalog& candidate_;
  const Calibration* plain_;
  const Calibration* calibration_;
  const Margins& margins_;
  NoiseParameters forward_;
  NoiseParameters backward_;
  int depth_ = 0;
  double row_at_kinks_ = 0;
};

}  // namespace ttrace
