#pragma once

#include <optional>

#include "ttrace/dtype.h"
#include "ttrace/statistics.h"

namespace ttrace {

/// The typical size of each statistic in a correct run.
struct Noise {
  double error = 0;
  double gain = 0;
  double row = 0;

  [[nodiscard]] Noise times(double factor) const {
    return {error * factor, gain * factor, row * factor};
  }
};

/// The roundings on the way to a tensor, from which its expected noise follows.
struct NoiseParameters {
  DType dtype = DType::f32;    ///< The coarsest on its path.
  int depth = 0;               ///< Leaf module calls on its path, forward and backward.
  std::int64_t reduction = 1;  ///< The longest sum that a kernel may have formed.
  int ranks = 1;               ///< That it is summed over.
  /// How far the two runs' weights have drifted apart, relative to their size.
  double drift = 0;
  /// The error that the tensors before it show, and may pass on.
  double inherited = 0;
  /// An error that all its elements may share, as when a constant is rounded in one run only.
  double coherent = 0;
  /// What one matrix product in FP8 adds, if either run has any.
  double quantized = 0;
  /// What a tensor before it showed because elements jumped at a kink.
  Noise jumps;
};

[[nodiscard]] Noise larger(const Noise& a, const Noise& b);

[[nodiscard]] Noise a_priori_noise(const NoiseParameters& parameters);

/// What a gradient of `count` elements gains at a kink whose input is off by `input_error`.
[[nodiscard]] Noise kink_noise(double input_error, std::int64_t count);

/// What a sum gains if it is rounded to `dtype` after each of its terms.
[[nodiscard]] Noise running_sum_noise(DType dtype, double terms);

/// Joins what jittered runs measured with what they cannot show.
[[nodiscard]] Noise calibrated_noise(const Noise& measured, const NoiseParameters& parameters,
                                     std::int64_t count);

/// About the least that a calibration would give, judged by the errors of the tensors before.
[[nodiscard]] Noise tight_noise(const NoiseParameters& parameters, std::int64_t count);

/// What an update of `count` elements gains if it follows only the signs of a gradient with this
/// error, as Adam's first one does.
[[nodiscard]] Noise flip_noise(double gradient_error, std::int64_t count);

/// The largest value of each statistic that round-off explains. All zero demands equality.
struct Tolerance {
  double error = 0;
  double gain = 0;
  double row = 0;

  /// The largest ratio of a statistic to its limit. Above 1, the tensors differ.
  [[nodiscard]] double excess(const Statistics& statistics) const;
};

/// The one tolerance of exact mode: float64's epsilon, with 16 of its 52 bits left to round-off.
inline constexpr double kExactTolerance = 0x1p-36;

inline constexpr double kDefaultFalseAlarmRate = 1e-3;

/// Turns noise into tolerances, such that a whole correct comparison fails at the given rate.
class Margins {
 public:
  Margins(double false_alarm_rate, std::int64_t tensors);

  [[nodiscard]] Tolerance tolerance(const Noise& noise, const Statistics& statistics) const;
  /// How many standard deviations each statistic is allowed.
  [[nodiscard]] double deviations() const { return deviations_; }

 private:
  double deviations_ = 0;
};

}  // namespace ttrace
