#include "tolerance/tolerances.h"

#include <algorithm>
#include <cmath>

namespace ttrace {
namespace {

/// In isolation, a tensor has the round-off of a few modules, and a parameter's of some more sums.
constexpr int kIsolatedDepth = 4;
constexpr int kIsolatedParameterDepth = 8;
/// With fewer elements, one that rounds the other way is not averaged out.
constexpr std::int64_t kFewReplicated = 32;

/// What is a strict bound on elements is only an average for their sketch.
double sketch_scatter(const Statistics& s) {
  return s.sketch_width == 0 ? 1 : 1 + (2 / std::sqrt(s.sketch_width));
}

/// No kernel sums over more than a weight's longest dim, or than the step's tokens.
std::int64_t longest_sum(const RunGraph& graph, const Batches& batches) {
  std::int64_t longest = 1;
  for (const Tensor* tensor : graph.tensors()) {
    const Shape& shape = tensor->shard_shape();
    const auto count = element_count(shape);
    if (count == 0 || shape.empty()) continue;
    if (tensor->id.role == Role::weight)
      longest = std::max({longest, shape.front(), count / shape.front()});
    if (tensor->id.role == Role::input)
      longest = std::max(longest, count / shape.back() * std::ssize(batches.microbatches));
  }
  return longest;
}

}  // namespace

Tolerances::Tolerances(const RunGraph& reference, const Batches& batches, const NoiseModel& model,
                       const Allowances& initial)
    : allowances(initial), reference_(&reference), batches_(&batches), model_(&model) {
  const auto applies = [&](const std::optional<Calibration>& calibration) {
    return calibration && calibration->describes(reference.step(), reference.digest()) &&
           !allowances.voids_calibration();
  };
  if (applies(model.plain)) plain_ = &*model.plain;
  if (applies(model.isolated)) isolated_ = &*model.isolated;
  forward_ = {.reduction = longest_sum(reference, batches)};
  for (const CallNode& call : reference.calls())
    forward_.depth = std::max(forward_.depth, 2 * call.depth_after);
  backward_ = forward_;
  for (const bool backward : {false, true}) {
    NoiseParameters& pass = backward ? backward_ : forward_;
    pass.dtype = reference.coarsest_dtype(backward);
    for (const DType cast : {DType::f32, DType::f16, DType::bf16}) {
      if (reference.casts_to(cast, backward)) pass.dtype = coarser(pass.dtype, cast);
    }
    if (reference.uses_fp8()) pass.quantized = fp8_product_error(backward);
  }
}

bool Tolerances::calibrated() const {
  return calibration() != nullptr && calibration()->dtype() == dtype();
}

std::optional<Noise> Tolerances::measured(const TensorId& id) const {
  // Until the first update, a coarser backward pass has no effect on the forward one.
  const bool first_forward = is_forward(id.role) && id.step == 0;
  if (calibration() == nullptr || calibration()->dtype() != noise(!first_forward).dtype)
    return std::nullopt;
  return calibration()->noise(id);
}

ToleranceOf Tolerances::given(DType dtype) {
  return [dtype](const Statistics& s) {
    const double step = epsilon(dtype) * sketch_scatter(s);
    return Tolerance{step / 2, s.sketch_loss * step / 2, step};
  };
}

ToleranceOf Tolerances::bounded(double difference_norm, DType dtype) {
  return [=](const Statistics& s) {
    const double carried = difference_norm == 0 ? 0 : 1.001 * difference_norm / s.reference_norm;
    const double bound = carried + (epsilon(dtype) * (1 + carried));
    if (s.sketch_width == 0) return Tolerance{bound, INFINITY, INFINITY};
    // The parts' differences may have been lost in their sketches' own round-off.
    const double unseen = 8 * epsilon(finer(dtype, DType::f32));
    return Tolerance{sketch_scatter(s) * (bound + unseen), INFINITY, INFINITY};
  };
}

NoiseParameters Tolerances::path_to(const Tensor& tensor) const {
  const Role role = tensor.id.role;
  NoiseParameters path = is_forward(role) ? forward_ : backward_;
  if (tensor.call >= 0) {
    const CallNode& call = reference_->call(tensor.call);
    const int depth =
        role == Role::input || role == Role::input_grad ? call.depth_before : call.depth_after;
    path.depth = is_forward(role) ? depth : path.depth - depth;
  }
  if (is_isolated())
    path.depth =
        std::min(path.depth, is_activation(role) ? kIsolatedDepth : kIsolatedParameterDepth);
  path.ranks = summed_rank_count(*reference_, *batches_, tensor.id, path.dtype);
  return allowances.widen(path, tensor.id);
}

ToleranceOf Tolerances::computed(const Tensor& tensor, double amplification,
                                 const Noise& least) const {
  if (!is_floating(tensor.dtype())) return fixed_tolerance(0);
  const Role role = tensor.id.role;
  NoiseParameters path = path_to(tensor);
  const auto own = reference_->is_table(tensor) ? allowances.table_dtype(tensor) : std::nullopt;
  if (own && epsilon(*own) < epsilon(path.dtype))
    path = {.dtype = *own, .depth = 2, .reduction = path.reduction};
  if (allowances.is_exact()) {
    // The error model only takes over where the weights have drifted, or a sum has cancelled.
    return [=, &margins = model_->margins](const Statistics& s) {
      const Tolerance modelled =
          margins.tolerance(larger(a_priori_noise(path).times(amplification), least), s);
      const double error = std::max(kExactTolerance, modelled.error);
      const double rows = std::sqrt(static_cast<double>(s.rows));
      return Tolerance{error, error * s.sketch_loss,
                       std::max(error, path.drift > 0 ? modelled.error * rows : modelled.row)};
    };
  }
  const double kink_row = is_forward(role) ? 0 : allowances.kink_row();
  return [=, calibrated = measured(tensor.id), tight = model_->tight,
          &margins = model_->margins](const Statistics& s) {
    if (calibrated) {
      // What was measured holds the amplification already. The floor under it does not.
      const Noise floor = larger(calibrated_noise({}, path, s.count).times(amplification), least);
      return margins.tolerance(larger(calibrated_noise(*calibrated, path, s.count), floor), s);
    }
    Noise modelled = tight ? tight_noise(path, s.count) : a_priori_noise(path);
    // Noise that all rows share looks like a gain in a sketch.
    if (s.sketch_width > 0)
      modelled.gain = std::max(modelled.gain, modelled.error / 8 / s.sketch_width);
    modelled.row = std::max(modelled.row, kink_row);
    // One flipped element of a weight can put all of the drift's error into one feature.
    if (path.drift > 0 && !is_activation(role))
      modelled.row =
          std::max(modelled.row, modelled.error * std::sqrt(static_cast<double>(s.rows)));
    return margins.tolerance(larger(modelled.times(amplification), least), s);
  };
}

ToleranceOf Tolerances::norm(const Tensor& tensor, double error, std::int64_t count) const {
  const double summing = 4 * epsilon(DType::f32) * std::sqrt(static_cast<double>(count));
  const double bound = (2 * error) + (2 * epsilon(dtype())) + summing;
  return [bound, plain = computed(tensor)](const Statistics& s) {
    Tolerance tolerance = plain(s);
    tolerance.error = std::min(tolerance.error, bound);
    return tolerance;
  };
}

Noise Tolerances::kink(std::int64_t count) const {
  return kink_noise(std::min(allowances.forward_error(), a_priori_noise(noise(false)).error),
                    count);
}

ToleranceOf Tolerances::at_kink(ToleranceOf plain, bool elementwise) const {
  return [plain = std::move(plain), elementwise, now = *this](const Statistics& s) {
    const Margins& margins = now.model_->margins;
    const Tolerance smooth = plain(s);
    const Noise kink = now.kink(s.count);
    const Tolerance jumps = margins.tolerance(kink, s);
    // Half of a row's elements may be zero, and the one that jumps may be its largest.
    const double length = s.numbers() / static_cast<double>(s.rows);
    const double row =
        std::max(std::hypot(2 * kink.error, margins.deviations() * std::sqrt(2 / length)), 0.5);
    return Tolerance{std::hypot(smooth.error, jumps.error), smooth.gain + jumps.gain,
                     elementwise && row < 1 ? std::max(row, smooth.row) : INFINITY};
  };
}

/// A kernel that adds with atomics rounds some elements the other way each time that it runs.
double Tolerances::replica_limit(const Tensor& tensor, std::int64_t count,
                                 double earlier_gap) const {
  const NoiseParameters path = path_to(tensor);
  const double step = epsilon(path.dtype);
  const double inherited =
      Allowances::inherited_replica_gap(earlier_gap, a_priori_noise(path).error);
  if (allowances.is_exact()) return std::max(kExactTolerance, inherited);
  if (step <= epsilon(DType::f32)) {
    const double own = 4 * step * std::sqrt(static_cast<double>(path.reduction * path.ranks));
    return std::max(own, inherited);
  }
  // Gradients that differ make the weights drift apart for good.
  if (tensor.id.role == Role::gradient) return step / 4;
  const double own = count < kFewReplicated ? epsilon(tensor.dtype()) + (step / 8)
                                            : step * std::sqrt(std::max(path.ranks, 2) / 8.0);
  return std::max(own, inherited);
}

double Tolerances::agreement() const {
  if (allowances.is_exact()) return 16 * std::max(kExactTolerance, expected_error());
  return std::clamp(std::sqrt(epsilon(dtype())), 1e-3, 0.1);
}

ToleranceOf Tolerances::update(const Tensor& tensor, double inherited, double rounding,
                               bool rounds_alike) const {
  // Few elements come near the agreement if the moments' error is far below it. But only a
  // calibration shows what the optimizer's own arithmetic adds, as Muon's iteration does.
  const double least = agreement() / (measured(tensor.id) || model_->tight ? 8 : 2);
  const double kept = std::clamp(std::sqrt(inherited * agreement()), least, agreement() / 2);
  // Where the runs round alike, only the weights that lie near a tie end up a digit apart.
  const double digits = rounds_alike
                            ? std::min(rounding / 2, std::sqrt((kept + inherited) * rounding))
                            : rounding / 2;
  const double error = kept + inherited + digits;
  const double bias = rounds_alike ? kept + inherited : error;
  const Noise modelled{error, std::max(bias / 8, noise(true).coherent), 3 * error};
  return
      [expected = larger(modelled, measured(tensor.id).value_or(Noise{})),
       &margins = model_->margins](const Statistics& s) { return margins.tolerance(expected, s); };
}

ToleranceOf Tolerances::sketched_update(const Tensor& tensor, double inherited,
                                        double rounding) const {
  return [=, known = measured(tensor.id).value_or(Noise{}), exact = allowances.is_exact(),
          kept = agreement() / 8, coherent = noise(true).coherent,
          &margins = model_->margins](const Statistics& s) {
    // On twins, no gradient is near enough to zero for a whole sign to flip.
    const Noise flips = flip_noise(inherited, exact ? INT64_MAX : s.count);
    const double smooth = kept + inherited + (rounding / 2);
    const Noise modelled{smooth + flips.error, std::max((smooth / 8) + flips.gain, coherent)};
    Tolerance tolerance = margins.tolerance(larger(modelled, known), s);
    tolerance.row = INFINITY;  // One row's signs may all be round-off.
    return tolerance;
  };
}

}  // namespace ttrace
