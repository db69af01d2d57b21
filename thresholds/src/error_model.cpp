#include "ttrace/error_model.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>

// docs/reference/error-model.md gives the reason for each constant here, and the measurements
// behind it.
namespace ttrace {
namespace {

/// One rounding in each of two runs, as a multiple of epsilon.
constexpr double kRounding = 0.3;
constexpr double kRoundingsPerCall = 2;
/// The worst row against the whole tensor, when nothing was measured.
constexpr double kWorstRow = 3;
/// How much a relative change of the weights moves what is computed from them.
constexpr double kDriftGain = 3;
/// The standard deviation of the logarithm of a statistic over its expected size.
constexpr double kErrorSpread = 0.2;
constexpr double kRowSpread = 0.28;
/// Jitter is twice as large as real round-off. The worst row, whose margin is widest, counts less.
constexpr double kJitteredRow = 2.0 / 3;
/// Below this many elements, a few jittered runs say too little.
constexpr std::int64_t kFewElements = 32;

/// Kernels accumulate in FP32, or in FP64 if that is the dtype. Their round-off grows with the
/// square root of the sum's length, and hides below the rounding of a coarser result.
double unit(const NoiseParameters& parameters) {
  const double stored = epsilon(parameters.dtype);
  const double accumulated = std::min(stored, epsilon(DType::f32));
  return std::max(stored, accumulated * std::sqrt(static_cast<double>(parameters.reduction)));
}

double gain_floor(const NoiseParameters& parameters) {
  const double stored = epsilon(parameters.dtype);
  const double bias = stored <= epsilon(DType::f32) ? unit(parameters) : stored / 64;
  return std::max(bias, parameters.coherent);
}

/// A weight that has drifted moves every token the same way, so its effect does not average out.
double drifted_gain(const NoiseParameters& parameters, double error) {
  return parameters.drift > 0 ? error / 4 : 0;
}

}  // namespace

Noise larger(const Noise& a, const Noise& b) {
  return {std::max(a.error, b.error), std::max(a.gain, b.gain), std::max(a.row, b.row)};
}

Noise a_priori_noise(const NoiseParameters& parameters) {
  const double roundings = (kRoundingsPerCall * parameters.depth) + parameters.ranks;
  const double own = kRounding * unit(parameters) * std::sqrt(roundings);
  const double carried =
      std::max(std::hypot(own, kDriftGain * parameters.drift), parameters.inherited);
  const double error = std::hypot(carried, parameters.quantized);
  const double gain =
      std::max({gain_floor(parameters), error / 8, drifted_gain(parameters, error)});
  return larger({error, gain, kWorstRow * error}, parameters.jumps);
}

Noise kink_noise(double input_error, std::int64_t count) {
  // A maximum that goes the other way changes two elements.
  const double share =
      (2 * input_error) + (2 / static_cast<double>(std::max<std::int64_t>(count, 1)));
  return {std::sqrt(share), share, 1};
}

Noise running_sum_noise(DType dtype, double terms) {
  // The partial sums are smaller than the whole, by half in the mean of their squares.
  const double error = kRounding * epsilon(dtype) * std::sqrt(terms / 2);
  return {error, error / 4, kWorstRow * error};
}

Noise calibrated_noise(const Noise& measured, const NoiseParameters& parameters,
                       std::int64_t count) {
  const Noise local = a_priori_noise({.dtype = parameters.dtype,
                                      .depth = count < kFewElements ? parameters.depth : 1,
                                      .reduction = parameters.reduction,
                                      .ranks = parameters.ranks});
  // Jitter is as large as the dtype's epsilon, which a long sum can exceed.
  const Noise scaled = measured.times(unit(parameters) / epsilon(parameters.dtype));
  const double quantized =
      parameters.quantized > 0 ? std::hypot(parameters.inherited, parameters.quantized) : 0;
  const double least = std::max({local.error, parameters.coherent, quantized, parameters.drift});
  const double error = std::max(scaled.error, least);
  const double gain =
      std::max({scaled.gain, gain_floor(parameters), drifted_gain(parameters, error)});
  return larger({error, gain, std::max({kJitteredRow * scaled.row, error, 1.5 * least})},
                parameters.jumps);
}

Noise tight_noise(const NoiseParameters& parameters, std::int64_t count) {
  const double seen = parameters.inherited;
  const Noise least =
      larger(calibrated_noise({}, parameters, count), {seen, 0, kJitteredRow * kWorstRow * seen});
  const Noise modelled = a_priori_noise(parameters);
  return {std::min(least.error, modelled.error), std::min(least.gain, modelled.gain),
          std::min(least.row, modelled.row)};
}

Noise flip_noise(double gradient_error, std::int64_t count) {
  // The share of signs that flip, and a part of one flip, so that the margin admits a few.
  const double share = (gradient_error / std::numbers::pi) +
                       (0.25 / static_cast<double>(std::max<std::int64_t>(count, 1)));
  return {2 * std::sqrt(share), 2 * share, 0};
}

double Tolerance::excess(const Statistics& statistics) const {
  if (statistics.non_finite > 0) return std::numeric_limits<double>::infinity();
  const auto over = [](double value, double limit) {
    if (std::isnan(value)) return std::numeric_limits<double>::infinity();
    return value == 0 || std::isinf(limit) ? 0 : value / limit;
  };
  return std::max({over(statistics.error, error), over(std::abs(statistics.gain), gain),
                   over(statistics.row, row)});
}

Margins::Margins(double false_alarm_rate, std::int64_t tensors) {
  // Three statistics a tensor share the rate equally. Bisect for the normal tail that is left.
  const double tail =
      false_alarm_rate / (3 * static_cast<double>(std::max<std::int64_t>(tensors, 1)));
  double high = 40;
  for (int i = 0; i < 60; ++i) {
    const double middle = (deviations_ + high) / 2;
    (std::erfc(middle / std::numbers::sqrt2) > tail ? deviations_ : high) = middle;
  }
}

Tolerance Margins::tolerance(const Noise& noise, const Statistics& statistics) const {
  // Where a few rows carry most of the tensor, only their elements' errors average out.
  const double share =
      statistics.rows > 0 ? statistics.effective_rows / static_cast<double>(statistics.rows) : 1;
  const double independent = std::max(share * statistics.numbers(), 1.0);
  // The norm of n errors scatters by 1 / sqrt(2n) on top of what the model leaves open.
  const double scatter = 1 + (deviations_ / std::sqrt(2 * independent));
  // Noise that all rows share is seen through a sketch's few numbers alone, as is each row's own.
  const double sketched = statistics.sketch_width > 0 ? 1.0 / statistics.sketch_width : 0;
  const double error =
      noise.error * std::exp(kErrorSpread * deviations_) * scatter * (1 + (sketched / 2));
  // Noise that turns a tensor also shortens its projection, by about the square of the angle.
  const double residual = std::min(statistics.residual, error);
  const double unseen = noise.error / std::sqrt(independent);
  const double gain =
      std::max({noise.gain, std::min(statistics.gain_spread, error), residual * residual, unseen});
  return {error, deviations_ * gain * statistics.sketch_loss,
          noise.row * std::exp(kRowSpread * deviations_) * scatter * (1 + sketched)};
}

}  // namespace ttrace
