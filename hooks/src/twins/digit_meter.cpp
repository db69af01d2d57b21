#include "twins/digit_meter.h"

#include <algorithm>
#include <cmath>

#include "ttrace/op_observer.h"

namespace ttrace::twins {
namespace {

/// Rounding the operands and the result gives about half an epsilon.
constexpr double kExplained = 2;
/// Kernels add their terms in FP32, which a result in FP32 shows.
constexpr double kExplainedInFp32 = 32;
/// Below this, a result is float64's own round-off, or its square.
constexpr double kLeastSquares = 1e-30;
constexpr std::size_t kMaxKept = 256;

double sum_of_squares(const at::Tensor& values) { return values.square().sum().item<double>(); }

/// An upcast does not bring back the digits that an ordinary run had lost before it.
at::Tensor as_ordinary(const TwinCall& call, const at::Tensor& tensor) {
  const DType digits =
      is_narrow(tensor) && !tensor.is_complex() ? call.store.roundings(tensor).digits : DType::f64;
  if (digits != DType::bf16 && digits != DType::f16) return tensor;
  return tensor.to(digits == DType::bf16 ? at::kBFloat16 : at::kHalf).to(tensor.scalar_type());
}

}  // namespace

DigitMeter& DigitMeter::instance() {
  static auto* const meter = new DigitMeter();  // Ops may run as the process exits.
  return *meter;
}

void DigitMeter::start(SourceLine source_line) {
  source_line_ = std::move(source_line);
  on_ = true;
}

void DigitMeter::set_module(std::string module) {
  if (!on_) return;
  const std::scoped_lock lock(mutex_);
  module_ = std::move(module);
}

void DigitMeter::set_module_in_backward(std::string module) {
  if (!on_) return;
  const std::scoped_lock lock(mutex_);
  const bool encloses = module.empty() || module_.starts_with(module + ".");
  if (!just_got_gradient_.exchange(true) || !encloses) module_ = std::move(module);
}

std::vector<LostDigits> DigitMeter::finish() {
  on_ = false;
  const std::scoped_lock lock(mutex_);
  std::vector<LostDigits> all;
  for (auto& [site, lost] : std::exchange(worst_, {})) all.push_back(std::move(lost));
  std::ranges::sort(all, std::greater(), &LostDigits::error);
  all.resize(std::min(all.size(), kMaxKept));
  sums_.clear();
  return all;
}

at::Tensor DigitMeter::rounded_result(const TwinCall& call) const {
  using enum OpTraits::Use;
  if (!on_ || !call.store.is_inside_step()) return {};
  torch::jit::Stack arguments = call.arguments;
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    const OpTraits::Use use = call.traits.uses[i];
    if (use == shape_only) continue;
    arguments[i] = map_tensors(arguments[i], [&](const at::Tensor& tensor) {
      return use == read ? as_ordinary(call, tensor) : tensor.clone();
    });
  }
  try {
    const auto results = tensors_in(call.run(std::move(arguments)));
    return results.empty() || !is_narrow(results[0]) || results[0].is_complex() ? at::Tensor()
                                                                                : results[0];
  } catch (const c10::Error&) {
    return {};  // This device has no kernel for these dtypes.
  }
}

double DigitMeter::with_earlier_terms(const TwinCall& call, DType dtype, const at::Tensor& real,
                                      double squares) {
  const auto place_of = [](const at::Tensor& tensor) {
    return Place(tensor.storage().unsafeGetStorageImpl(), tensor.storage_offset());
  };
  const std::string& name = call.traits.name;
  const auto operands = call.tensors({OpTraits::Use::read, OpTraits::Use::updated});
  const std::scoped_lock lock(mutex_);
  const bool adds =
      name == "aten::add" || name == "aten::add_" || name == "aten::sub" || name == "aten::sub_";
  const c10::IValue& alpha = call.arguments.back();
  if (!adds || !alpha.isScalar() || !alpha.toScalar().equal(1)) {
    sums_.erase(place_of(real));
    return squares;
  }
  double earlier = 0;
  for (const at::Tensor& operand : operands) {
    const auto found = sums_.find(place_of(operand));
    if (found != sums_.end() && found->second.dtype == dtype && operand.sizes() == real.sizes() &&
        call.traits.is_pointwise)
      earlier = std::max(earlier, found->second.squares);
  }
  if (sums_.size() > prune_at_) {
    std::erase_if(sums_, [](const auto& entry) { return entry.second.storage.expired(); });
    prune_at_ = (2 * sums_.size()) + kMaxKept;
  }
  sums_.insert_or_assign(place_of(real),
                         RunningSum{real.storage().getWeakStorageImpl(), squares + earlier, dtype});
  return squares + earlier;
}

void DigitMeter::add(const TwinCall& call, const at::Tensor& rounded, const at::Tensor& exact,
                     const at::Tensor& real) {
  just_got_gradient_ = false;
  if (rounded.sizes() != exact.sizes() || !is_narrow(real) || exact.scalar_type() != at::kDouble)
    return;
  DType dtype = value_dtype(rounded);
  for (const at::Tensor& operand : call.tensors({OpTraits::Use::read, OpTraits::Use::updated})) {
    if (is_narrow(operand))
      dtype = coarser(dtype, coarser(value_dtype(operand), call.store.roundings(operand).digits));
  }
  // Masks are infinite, and FP8 is rounded on purpose.
  const at::Tensor difference = rounded.to(at::kDouble).sub(exact).nan_to_num(0, 0, 0);
  const double squares = with_earlier_terms(call, dtype, real, sum_of_squares(difference));
  const double size = sum_of_squares(exact.nan_to_num(0, 0, 0));
  const double error = std::sqrt(squares / size);
  // A result that is zero in real arithmetic, as a key bias's gradient is, has no digits to lose.
  const bool is_zero = size < kLeastSquares || !(error < 1 / epsilon(DType::f32));
  const double explained = size_of(dtype) == 2 ? kExplained : kExplainedInFp32;
  if (size_of(dtype) == 1 || is_zero || error <= explained * epsilon(dtype)) return;
  LostDigits lost{error, dtype, call.traits.name, "", source_line_()};
  const std::scoped_lock lock(mutex_);
  lost.module = module_;
  LostDigits& worst = worst_[{lost.op, lost.module, lost.line}];
  if (lost.error > worst.error) worst = std::move(lost);
}

void measure_digits(SourceLine source_line) {
  DigitMeter::instance().start(std::move(source_line));
}
void set_current_module(std::string module) {
  DigitMeter::instance().set_module(std::move(module));
}
void note_output_gradient(std::string module) {
  DigitMeter::instance().set_module_in_backward(std::move(module));
}
std::vector<LostDigits> take_lost_digits() { return DigitMeter::instance().finish(); }

}  // namespace ttrace::twins
