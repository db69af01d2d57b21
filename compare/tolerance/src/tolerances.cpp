#include "tolerance/tolerances.h"

#include <algorithm>
#include <cmath>

namespace ttrace {
namespace {

bool is_forward(Role role) { return role == Role::input || role == Role::output; }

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

/// A table of positions or angles is made from integers alone, and no gradient comes back to it.
/// So the rest of the model's round-off never reaches it.
bool is_table(const RunGraph& graph, const Tensor& tensor) {
  if (tensor.id.role != Role::output || tensor.call < 0) return false;
  const CallNode& call = graph.call(tensor.call);
  const auto brings_error = [](const Tensor* other) {
    return is_backward(other->id.role) ||
           (other->id.role == Role::input && is_floating(other->dtype()));
  };
  const auto is_own_weight = [&](const Tensor* other) {
    return other->id.role == Role::weight && other->id.module == call.module;
  };
  return call.children.empty() && call.parent >= 0 &&
         std::ranges::none_of(call.tensors, brings_error) &&
         std::ranges::none_of(graph.tensors(), is_own_weight);
}

}  // namespace

Tolerances::Tolerances(const RunGraph& reference, const Batches& batches, const NoiseModel& model,
                       const Allowances& initial)
    : allowances(initial), reference_(&reference), model_(&model) {
  const auto applies = [&](const std::optional<Calibration>& calibration) {
    return calibration && calibration->describes(reference.step(), reference.digest()) &&
           !allowances.voids_calibration();
  };
  if (applies(model.plain)) plain_ = &*model.plain;
  if (applies(model.isolated)) isolated_ = &*model.isolated;
  forward_ = {.reduction = longest_sum(reference, batches),
              .ranks = static_cast<int>(reference.files().size())};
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
  return [step = epsilon(dtype)](const Statistics&) { return Tolerance{step / 2, step / 2, step}; };
}

ToleranceOf Tolerances::bounded(double difference_norm, DType dtype) {
  return [=](const Statistics& s) {
    const double carried = difference_norm == 0 ? 0 : 1.001 * difference_norm / s.reference_norm;
    return Tolerance{carried + (epsilon(dtype) * (1 + carried)), INFINITY, INFINITY};
  };
}

ToleranceOf Tolerances::computed(const Tensor& tensor, double amplification,
                                 const Noise& least) const {
  if (!is_floating(tensor.dtype())) return fixed_tolerance(0);
  const Role role = tensor.id.role;
  NoiseParameters path = noise(!is_forward(role));
  if (tensor.call >= 0) {
    const CallNode& call = reference_->call(tensor.call);
    const int depth =
        role == Role::input || role == Role::input_grad ? call.depth_before : call.depth_after;
    path.depth = is_forward(role) ? depth : path.depth - depth;
  }
  const auto own = is_table(*reference_, tensor) ? allowances.table_dtype(tensor) : std::nullopt;
  if (own && epsilon(*own) < epsilon(path.dtype))
    path = {.dtype = *own, .depth = 2, .reduction = path.reduction};
  const double kink_row = is_forward(role) ? 0 : allowances.kink_row();
  return [=, calibrated = measured(tensor.id), &margins = model_->margins](const Statistics& s) {
    if (calibrated) {
      // What was measured holds the amplification already. The floor under it does not.
      const Noise floor = larger(calibrated_noise({}, path, s.count).times(amplification), least);
      return margins.tolerance(larger(calibrated_noise(*calibrated, path, s.count), floor), s);
    }
    Noise modelled = a_priori_noise(path);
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

ToleranceOf Tolerances::at_kink(ToleranceOf plain) const {
  return [plain = std::move(plain), input_error = allowances.forward_error(),
          &margins = model_->margins](const Statistics& s) {
    const Tolerance smooth = plain(s);
    const Tolerance jumps = margins.tolerance(kink_noise(input_error, s.count), s);
    return Tolerance{std::hypot(smooth.error, jumps.error), smooth.gain + jumps.gain, INFINITY};
  };
}

double Tolerances::agreement() const { return std::clamp(std::sqrt(epsilon(dtype())), 1e-3, 0.1); }

ToleranceOf Tolerances::update(const Tensor& tensor, double looseness) const {
  const double error = (agreement() / 2) + looseness;
  const Noise modelled{error, std::max(error / 8, noise(true).coherent), 3 * error};
  return
      [expected = larger(modelled, measured(tensor.id).value_or(Noise{})),
       &margins = model_->margins](const Statistics& s) { return margins.tolerance(expected, s); };
}

}  // namespace ttrace
