#pragma once

#include "tolerance/allowances.h"
#include "ttrace/calibration.h"

namespace ttrace {

/// What is known of the reference's noise, for all steps.
struct NoiseModel {
  Margins margins{kDefaultFalseAlarmRate, 1000};
  std::optional<Calibration> plain;
  std::optional<Calibration> isolated;  ///< Set only if the candidate ran in isolation.
};

/// Applies the error model to the tensors of one step.
class Tolerances {
 public:
  /// `reference` and `model` must outlive it.
  Tolerances(const RunGraph& reference, const Batches& batches, const NoiseModel& model,
             const Allowances& initial);

  /// The coarsest dtype that the step rounds to.
  [[nodiscard]] DType dtype() const { return noise(true).dtype; }
  [[nodiscard]] bool calibrated() const;
  [[nodiscard]] const NoiseModel& model() const { return *model_; }

  /// For what is loaded and not computed: it may differ by a rounding to `dtype` alone.
  [[nodiscard]] static ToleranceOf given(DType dtype);
  /// For a sum of parts that have been compared: the triangle inequality bounds its difference.
  [[nodiscard]] static ToleranceOf bounded(double difference_norm, DType dtype);

  /// `amplification` is for a tensor that is a power of a gradient, or mostly cancellation.
  /// `least` is noise that is known to reach it.
  [[nodiscard]] ToleranceOf computed(const Tensor& tensor, double amplification = 1,
                                     const Noise& least = {}) const;
  /// For the norm of `count` gradient elements that are off by `error`, which bounds its own.
  [[nodiscard]] ToleranceOf norm(const Tensor& tensor, double error, std::int64_t count) const;
  /// For the elements of an update whose moments agree within `agreement()`. `looseness` is the
  /// relative error that its gradient and the rounding of its weight add.
  [[nodiscard]] ToleranceOf update(const Tensor& tensor, double looseness) const;
  /// For a gradient that has passed a kink.
  [[nodiscard]] ToleranceOf at_kink(ToleranceOf plain) const;
  [[nodiscard]] double agreement() const;
  /// The a priori error of a gradient.
  [[nodiscard]] double expected_error() const { return a_priori_noise(noise(true)).error; }

  Allowances allowances;

 private:
  /// At the end of the step.
  [[nodiscard]] NoiseParameters noise(bool backward) const {
    return allowances.widen(backward ? backward_ : forward_, backward);
  }
  [[nodiscard]] const Calibration* calibration() const {
    return isolated_ != nullptr && allowances.is_isolated() ? isolated_ : plain_;
  }
  [[nodiscard]] std::optional<Noise> measured(const TensorId& id) const;

  const RunGraph* reference_;
  const NoiseModel* model_;
  const Calibration* plain_ = nullptr;  ///< Null unless it applies to this step.
  const Calibration* isolated_ = nullptr;
  NoiseParameters forward_;
  NoiseParameters backward_;
};

}  // namespace ttrace
