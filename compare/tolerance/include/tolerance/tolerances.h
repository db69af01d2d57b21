#pragma once

#include "tolerance/allowances.h"
#include "ttrace/calibration.h"

namespace ttrace {

/// What is known of the reference's noise, for all steps.
struct NoiseModel {
  Margins margins{kDefaultFalseAlarmRate, 1000};
  std::optional<Calibration> plain;
  bool tight = false;                   ///< As `CompareOptions::tight`.
  bool is_isolated = false;             ///< The candidate ran in isolation.
  std::optional<Calibration> isolated;  ///< Set only if it did.
};

/// Applies the error model to the tensors of one step.
class Tolerances {
 public:
  /// `reference`, `batches` and `model` must outlive it.
  Tolerances(const RunGraph& reference, const Batches& batches, const NoiseModel& model,
             const Allowances& initial);

  /// The coarsest dtype that the step rounds to.
  [[nodiscard]] DType dtype() const { return noise(true).dtype; }
  /// The coarsest that an ordinary run is allowed in the forward pass, or in the whole step.
  [[nodiscard]] DType real_dtype(bool with_backward) const {
    return coarser((with_backward ? backward_ : forward_).dtype,
                   allowances.candidate_dtype(with_backward));
  }
  [[nodiscard]] bool is_quantized() const { return noise(true).quantized > 0; }
  /// Whether errors are still kept from travelling from module to module.
  [[nodiscard]] bool is_isolated() const { return model_->is_isolated && allowances.is_isolated(); }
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
  /// For the elements of an update whose moments agree within `agreement()`. `inherited` is the
  /// moment's relative error, and `rounding` the weight's last digit relative to the update.
  /// If `rounds_alike`, equal updates leave equal weights in the two runs.
  [[nodiscard]] ToleranceOf update(const Tensor& tensor, double inherited, double rounding,
                                   bool rounds_alike) const;
  /// For a sketch of an update, which has the elements whose moments differ as well.
  [[nodiscard]] ToleranceOf sketched_update(const Tensor& tensor, double inherited,
                                            double rounding) const;
  /// For a gradient that has passed a kink. An `elementwise` one spoils no whole row.
  [[nodiscard]] ToleranceOf at_kink(ToleranceOf plain, bool elementwise) const;
  [[nodiscard]] Noise kink(std::int64_t count) const;
  /// How far replicas may be from each other, with `count` elements, if those before them were
  /// up to `earlier_gap` apart.
  [[nodiscard]] double replica_limit(const Tensor& tensor, std::int64_t count,
                                     double earlier_gap) const;
  [[nodiscard]] double agreement() const;
  /// The a priori error of a gradient.
  [[nodiscard]] double expected_error() const { return a_priori_noise(noise(true)).error; }

  Allowances allowances;

 private:
  /// At the end of a pass.
  [[nodiscard]] NoiseParameters noise(bool backward) const {
    return path_to({.id = {.role = backward ? Role::grad_norm : Role::output}});
  }
  [[nodiscard]] NoiseParameters path_to(const Tensor& tensor) const;
  [[nodiscard]] const Calibration* calibration() const {
    return isolated_ != nullptr && allowances.is_isolated() ? isolated_ : plain_;
  }
  [[nodiscard]] std::optional<Noise> measured(const TensorId& id) const;

  const RunGraph* reference_;
  const Batches* batches_;
  const NoiseModel* model_;
  const Calibration* plain_ = nullptr;  ///< Null unless it applies to this step.
  const Calibration* isolated_ = nullptr;
  NoiseParameters forward_;
  NoiseParameters backward_;
};

}  // namespace ttrace
