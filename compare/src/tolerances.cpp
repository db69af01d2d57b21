#include "tolerances.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace ttrace {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

bool is_forward(Role role) { return role == Role::input || role == Role::output; }

/// No kernel sums over more than a weight's longest dim, or than the step's tokens.
std::int64_t longest_sum(const Catalog& catalog, const Batches& batches) {
  std::int64_t longest = 1;
  for (const Tensor* tensor : catalog.tensors()) {
    const Shape& shape = tensor->shards.front().record->shape;
    const auto count = element_count(shape);
    if (count == 0 || shape.empty()) continue;
    if (tensor->id.role == Role::weight)
      longest = std::max({longest, shape.front(), count / shape.front()});
    if (tensor->id.role == Role::input) {
      longest = std::max(longest, count / shape.back() * std::ssize(batches.cells));
    }
  }
  return longest;
}

const Calibration* if_it_fits(const std::optional<Calibration>& calibration,
                              const Catalog& reference) {
  return calibration && calibration->describes(reference.step(), reference.digest()) ? &*calibration
                                                                                     : nullptr;
}

bool casts_to(const Catalog& catalog, DType dtype, bool with_backward) {
  const std::string name(to_string(dtype));
  return !catalog.fact("cast:" + name).empty() ||
         (with_backward && !catalog.fact("backward_cast:" + name).empty());
}

}  // namespace

bool uses_fp8(const Catalog& catalog) {
  return casts_to(catalog, DType::e4m3, true) || casts_to(catalog, DType::e5m2, true);
}

DType coarsest_format(const Catalog& catalog, bool with_backward) {
  DType format = DType::f64;
  for (const Tensor* tensor : catalog.tensors()) {
    const Role role = tensor->id.role;
    const bool counts = role == Role::output || role == Role::weight ||
                        (with_backward && (is_backward(role) || role == Role::gradient));
    if (counts && tensor->missing().empty() && size_of(tensor->dtype()) > 1)
      format = coarser(format, tensor->dtype());
  }
  for (const DType hidden : {DType::tf32, DType::f16, DType::bf16}) {
    const std::string name(to_string(hidden));
    if (!catalog.fact("arithmetic:" + name).empty() ||
        (with_backward && catalog.fact("backward_format") == name)) {
      format = coarser(format, hidden);
    }
  }
  return format;
}

Tolerances::Tolerances(const Catalog& reference, const Catalog& candidate, const SampleMap& samples,
                       const std::optional<Calibration>& plain,
                       const std::optional<Calibration>& isolated, const Margins& margins)
    : reference_(reference),
      candidate_(candidate),
      plain_(if_it_fits(plain, reference)),
      calibration_(if_it_fits(isolated, reference)),
      margins_(margins) {
  if (calibration_ == nullptr) calibration_ = plain_;
  // Jitter imitates FP8 only where the reference uses it.
  if (uses_fp8(candidate) && !uses_fp8(reference)) plain_ = calibration_ = nullptr;
  for (const bool backward : {false, true}) {
    const DType ours = coarsest_format(reference, backward);
    const DType theirs = coarsest_format(candidate, backward);
    NoiseParameters& parameters = backward ? backward_ : forward_;
    parameters = {
        .format = coarser(ours, theirs),
        .reduction = longest_sum(reference, samples.reference),
        .ranks = static_cast<int>(std::max(reference.files().size(), candidate.files().size()))};
    if (ours != theirs) parameters.coherent = epsilon(parameters.format) / 4;
    // A cast inside a module counts if both runs make it. In the candidate alone, it is the bug.
    for (const DType hidden : {DType::f32, DType::f16, DType::bf16}) {
      if (casts_to(reference, hidden, backward))
        parameters.format = coarser(parameters.format, hidden);
    }
    if (uses_fp8(reference) || uses_fp8(candidate))
      parameters.quantized = fp8_product_error(backward);
  }
  for (const CallNode& call : reference.calls()) depth_ = std::max(depth_, call.depth_after);
}

bool Tolerances::calibrated() const {
  return calibration_ != nullptr && calibration_->format() == backward_.format;
}

std::optional<Noise> Tolerances::measured(const TensorId& id) const {
  // Until the first update, a coarser backward pass has no effect on the forward one.
  const bool first_forward = calibration_ != nullptr && is_forward(id.role) && id.step == 0;
  const bool fits = first_forward ? calibration_->format() == forward_.format : calibrated();
  return fits ? calibration_->noise(id) : std::nullopt;
}

LimitsOf Tolerances::given(DType reference, DType candidate) {
  const double step = epsilon(coarser(reference, candidate));
  return [step](const Statistics&) { return Tolerance{step / 2, step / 2, step}; };
}

LimitsOf Tolerances::bounded(double difference_norm, DType reference, DType candidate) {
  return [=](const Statistics& statistics) {
    const double carried =
        difference_norm == 0 ? 0 : 1.001 * difference_norm / statistics.reference_norm;
    return Tolerance{carried + (epsilon(coarser(reference, candidate)) * (1 + carried)), kInfinity,
                     kInfinity};
  };
}

/// A table of positions or angles is made from integers alone, and no gradient comes back to it.
/// So the rest of the model's round-off never reaches it, and its own format is all that counts.
std::optional<DType> Tolerances::format_of_table(const Tensor& tensor) const {
  if (tensor.id.role != Role::output || tensor.call < 0) return std::nullopt;
  const CallNode& call = reference_.call(tensor.call);
  const Tensor* theirs = candidate_.find(tensor.id);
  const auto computed_upon = [](const Tensor* other) {
    return is_backward(other->id.role) ||
           (other->id.role == Role::input && is_floating(other->dtype()));
  };
  const auto is_own_weight = [&](const Tensor* other) {
    return other->id.role == Role::weight && other->id.module == call.module;
  };
  if (theirs == nullptr || !call.children.empty() || call.parent < 0 ||
      std::ranges::any_of(call.tensors, computed_upon) ||
      std::ranges::any_of(reference_.tensors(), is_own_weight) ||
      coarsest_format(reference_, false) != coarsest_format(candidate_, false)) {
    return std::nullopt;
  }
  return coarser(tensor.dtype(), theirs->dtype());
}

LimitsOf Tolerances::computed(const Tensor& tensor, double amplification,
                              const Noise& least) const {
  if (!is_floating(tensor.dtype())) return [](const Statistics&) { return Tolerance{}; };
  const Role role = tensor.id.role;
  NoiseParameters parameters = is_forward(role) ? forward_ : backward_;
  parameters.depth = 2 * depth_;
  if (tensor.call >= 0) {
    const CallNode& call = reference_.call(tensor.call);
    const int depth =
        role == Role::input || role == Role::input_grad ? call.depth_before : call.depth_after;
    parameters.depth = is_forward(role) ? depth : (2 * depth_) - depth;
  }
  if (const auto format = format_of_table(tensor);
      format && epsilon(*format) < epsilon(parameters.format)) {
    parameters = {.format = *format, .depth = 2, .reduction = parameters.reduction};
  }
  const double inherited_row = is_forward(role) ? 0 : row_at_kinks_;
  return [=, noise = measured(tensor.id), &margins = margins_](const Statistics& statistics) {
    if (!noise) {
      Noise modelled = a_priori_noise(parameters);
      modelled.row = std::max(modelled.row, inherited_row);
      // One flipped element of a weight can put all of the drift's error into one feature.
      if (parameters.drift > 0 && !is_activation(role))
        modelled.row = std::max(modelled.row,
                                modelled.error * std::sqrt(static_cast<double>(statistics.rows)));
      return margins.limits(larger(modelled.times(amplification), least), statistics);
    }
    // What was measured holds the amplification already; the floor under it does not.
    const Noise floor =
        larger(calibrated_noise({}, parameters, statistics.count).times(amplification), least);
    return margins.limits(larger(calibrated_noise(*noise, parameters, statistics.count), floor),
                          statistics);
  };
}

LimitsOf Tolerances::norm(const Tensor& tensor, double error, std::int64_t count) const {
  const double summing = 4 * epsilon(DType::f32) * std::sqrt(static_cast<double>(count));
  const double bound = (2 * error) + (2 * epsilon(backward_.format)) + summing;
  return [bound, limits = computed(tensor)](const Statistics& statistics) {
    Tolerance found = limits(statistics);
    found.error = std::min(found.error, bound);
    return found;
  };
}

LimitsOf Tolerances::kinked(LimitsOf limits, double forward_error) const {
  return [limits = std::move(limits), forward_error,
          &margins = margins_](const Statistics& statistics) {
    const Tolerance plain = limits(statistics);
    const Tolerance jumps = margins.limits(kink_noise(forward_error, statistics.count), statistics);
    return Tolerance{std::hypot(plain.error, jumps.error), plain.gain + jumps.gain, kInfinity};
  };
}

void Tolerances::note_jumps(const Statistics& statistics) {
  forward_.jumps = backward_.jumps =
      larger(backward_.jumps, {statistics.error, std::abs(statistics.gain), statistics.row});
}

double Tolerances::agreement() const {
  return std::clamp(std::sqrt(epsilon(backward_.format)), 1e-3, 0.1);
}

double Tolerances::expected_error() const {
  NoiseParameters parameters = backward_;
  parameters.depth = 2 * depth_;
  return a_priori_noise(parameters).error;
}

LimitsOf Tolerances::update(const Tensor& tensor, double looseness) const {
  const double error = (agreement() / 2) + looseness;
  const Noise modelled{error, std::max(error / 8, backward_.coherent), 3 * error};
  return [noise = larger(modelled, measured(tensor.id).value_or(Noise{})), &margins = margins_](
             const Statistics& statistics) { return margins.limits(noise, statistics); };
}

void Tolerances::expect_jitter(DType format) {
  forward_.format = coarser(forward_.format, format);
  backward_.format = coarser(backward_.format, format);
  forward_.inherited = backward_.inherited = 0.05;
}

void Tolerances::note_error(double relative) {
  forward_.inherited = backward_.inherited = std::max(backward_.inherited, relative);
}

}  // namespace ttrace
