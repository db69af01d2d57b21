// Runs an ATen op on twins.
#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>

#include <algorithm>

#include "ttrace/op_observer.h"
#include "twins/digit_meter.h"

namespace ttrace::twins {
namespace {

using torch::jit::Stack;
using Use = OpTraits::Use;

/// A Python number that torch has put into a tensor. It has no say in the result's dtype.
bool is_number(const at::Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->is_wrapped_number();
}

/// The dtype of the results, if it is known without running the real op.
std::optional<at::ScalarType> known_result_type(const TwinCall& call) {
  if (!call.traits.keeps_dtype) return std::nullopt;
  std::optional<at::ScalarType> type;
  for (const at::Tensor& tensor : tensors_in(call.arguments)) {
    if (is_number(tensor) || tensor.scalar_type() == at::kBool) continue;
    if (!is_narrow(tensor) || tensor.is_complex() || (type && type != tensor.scalar_type()))
      return std::nullopt;
    type = tensor.scalar_type();
  }
  return type;
}

/// For an op that copies: the digits of its `index`th source, or the most that any has.
DType copied_digits(const TwinCall& call, std::size_t index) {
  if (!call.traits.copies) return DType::f64;
  auto sources = call.tensors({Use::read, Use::updated});
  if (call.traits.rescales && sources.size() > 1 && sources.back().dim() == 0) sources.pop_back();
  const std::size_t results = std::max<std::size_t>(call.written.size(), 1);
  if (sources.empty() || ((call.traits.rescales || results > 1) && sources.size() != results))
    return DType::f64;
  if (results > 1) sources = {sources[index]};
  const auto digits = [&](const at::Tensor& source) {
    return is_narrow(source) ? call.store.roundings(source).digits : DType::f64;
  };
  return digits(*std::ranges::min_element(
      sources, {}, [&](const at::Tensor& source) { return epsilon(digits(source)); }));
}

/// An op without floating-point arguments computes in the default dtype, unless it is told not to.
void ask_for_float64(const TwinCall& call, Stack& wide, const Stack& real_results) {
  const auto results = tensors_in(real_results);
  if (results.size() != 1 || !is_narrow(results.front())) return;
  const auto is_float = [](const at::Tensor& t) { return t.is_floating_point() && !is_number(t); };
  const auto to_double = [](const at::Tensor& t) { return is_number(t) ? t : t.to(at::kDouble); };
  const bool has_floats =
      std::ranges::any_of(tensors_in(wide), is_float) || results[0].is_complex();
  for (std::size_t i = 0; i < wide.size(); ++i) {
    if (call.traits.uses[i] == Use::dtype && wide[i].isNone())
      wide[i] = wide_type(results.front().scalar_type());
    if (call.traits.is_pointwise && !has_floats && call.traits.name != "aten::where")
      wide[i] = map_tensors(wide[i], to_double);
  }
}

/// One product for each group. A 2-d operand is cut into the groups at the given ends.
at::Tensor grouped_product(const at::Tensor& a, const at::Tensor& b, const c10::IValue& ends) {
  if (ends.isNone()) return a.bmm(b);
  const at::Tensor cuts = ends.toTensor().to(at::kCPU, at::kLong);
  const auto groups = [&](const at::Tensor& operand, int dim) {
    return operand.dim() == 3 ? operand.unbind() : operand.tensor_split(cuts, dim);
  };
  const bool sums = a.dim() == 2 && b.dim() == 2;
  const auto lefts = groups(a, sums ? 1 : 0);
  const auto rights = groups(b, sums ? 0 : 1);
  std::vector<at::Tensor> products;
  for (std::int64_t i = 0; i < cuts.numel(); ++i) products.push_back(lefts[i].mm(rights[i]));
  if (sums) return at::stack(products);
  // What lies past the last end belongs to no group.
  products.push_back(a.dim() == 2 ? a.new_zeros({lefts.back().size(0), b.size(2)})
                                  : a.new_zeros({a.size(1), rights.back().size(1)}));
  return at::cat(products, a.dim() == 2 ? 0 : 1);
}

/// The few ops that cannot simply be handed float64 are spelled out.
Stack run_wide(const TwinCall& call, Stack wide, const Stack& real_results) {
  const std::string& name = call.traits.name;
  if (name == "aten::_scaled_mm" && call.written.empty()) {
    const auto scaled = [&](std::size_t i) {
      return wide[i].toTensor().mul(wide[i + 2].toTensor());
    };
    const at::Tensor product = scaled(0).mm(scaled(1));
    return {wide[4].isNone() ? product : product.add(wide[4].toTensor())};
  }
  if (name == "aten::_grouped_mm" && wide[3].isNone())
    return {grouped_product(wide[0].toTensor(), wide[1].toTensor(), wide[2])};
  if (name == "aten::native_dropout" && call.written.empty()) {
    const double rate = wide[2].isBool() && !wide[2].toBool() ? 0 : wide[1].toDouble();
    const at::Tensor& mask = real_results.at(1).toTensor();
    return {wide[0].toTensor().mul(mask).mul_(rate < 1 ? 1 / (1 - rate) : 0), mask};
  }
  if (name == "aten::_softmax" || name == "aten::_log_softmax") wide[2] = false;  // half_to_float
  return call.run(std::move(wide));
}

/// Finishes an op that ran on the real tensors alone.
void widen_written(const TwinCall& call, std::initializer_list<Use> uses) {
  for (const at::Tensor& tensor : call.tensors(uses)) {
    if (is_narrow(tensor)) call.store.widen(tensor);
  }
}

void add_op_leak(const TwinCall& call, const Stack& results) {
  DType precision = DType::f32;
  for (const Stack* values : {&call.arguments, &results}) {
    for (const at::Tensor& tensor : tensors_in(*values))
      precision = coarser(precision, value_dtype(tensor));
  }
  call.store.add_leak({Leak::Kind::op, precision, call.traits.name});
}

/// Rounded probabilities are no leak: both runs round them alike, and draw the same outcomes.
Stack draw(const TwinCall& call) {
  Stack results = call.run(call.arguments);
  widen_written(call, {Use::updated, Use::overwritten});
  const std::string& name = call.traits.name;
  const auto has_twin = [&](const at::Tensor& t) { return is_narrow(t) && call.store.has_twin(t); };
  if (!name.starts_with("aten::bernoulli") && !name.ends_with("nomial") &&
      name != "aten::poisson" && std::ranges::any_of(call.tensors({Use::read}), has_twin))
    add_op_leak(call, results);
  return results;
}

/// New memory gets a twin at once, so that it shows if anything but an op fills it.
Stack allocate(const TwinCall& call) {
  Stack results = call.run(call.arguments);
  if (const at::Tensor& tensor = results.front().toTensor(); is_narrow(tensor)) {
    std::ignore = call.store.target(tensor);
    call.store.set_origin(tensor);
  }
  return results;
}

/// Python's floats are rounded before any op sees them. A tensor over NumPy's memory, which cannot
/// be resized, has the values that it had there.
Stack lift(const TwinCall& call) {
  const at::Tensor& tensor = call.arguments.front().toTensor();
  if (is_narrow(tensor) && tensor.storage().resizable()) {
    call.store.widen(tensor);
    if (!are_short(tensor)) call.store.add_leak({Leak::Kind::numbers, value_dtype(tensor)});
  }
  return call.run(call.arguments);
}

Stack mark(const TwinCall& call) {
  if (const at::Tensor& tensor = call.arguments.front().toTensor(); is_narrow(tensor))
    std::ignore = call.run({call.store.target(tensor), call.arguments.back()});
  return call.run(call.arguments);
}

bool copies_whole_storage(const TwinCall& call) {
  const auto is_whole = [](const at::Tensor& t) {
    return t.scalar_type() == at::kByte && t.is_contiguous() && t.nbytes() == t.storage().nbytes();
  };
  const auto tensors = tensors_in(call.arguments);
  return call.traits.name == "aten::copy_" && std::ranges::all_of(tensors, is_whole) &&
         tensors[0].sizes() == tensors[1].sizes() && call.store.has_twin(tensors[1]);
}

Stack copy_storage(const TwinCall& call) {
  Stack results = call.run(call.arguments);
  call.store.copy_twins(call.arguments[1].toTensor(), call.arguments[0].toTensor());
  return results;
}

/// Positions and counts are the same integers in every layout, so their rounding to 16 bits is
/// too. It stays, because a position that BF16 cannot hold is a bug.
bool rounds_integers(const TwinCall& call) {
  const std::string& name = call.traits.name;
  return (name == "aten::arange" || name == "aten::_to_copy" || name == "aten::copy_") &&
         std::ranges::none_of(call.tensors({Use::read}), &at::Tensor::is_floating_point);
}

/// A new result of the op on twins, as the job is to get it.
c10::IValue real_result(const TwinCall& call, const c10::IValue& wide, const c10::IValue& real,
                        std::optional<at::ScalarType> type, Roundings sources) {
  const auto arguments = tensors_in(call.arguments);
  if (real.isTensor() && (!real.toTensor().defined() || !wide.toTensor().defined())) return real;
  const auto reals = tensors_in({&real, 1});
  std::size_t next = 0;
  return map_tensors(wide, [&](const at::Tensor& values) {
    if (type)
      return values.scalar_type() == at::kDouble ? call.store.adopt(values, *type, {}, sources)
                                                 : values;
    const at::Tensor& like = reals.at(next++);
    const auto is_alias = [&](const at::Tensor& argument) { return like.is_alias_of(argument); };
    if (!is_dense(like) || std::ranges::any_of(arguments, is_alias)) return like;
    if (!is_narrow(like)) return values.to(like.scalar_type());
    if (is_narrow(values)) add_op_leak(call, {values});
    const auto wanted = wide_type(like.scalar_type());
    return call.store.adopt(values.to(wanted), like.scalar_type(), like, sources);
  });
}

Stack compute(TwinCall& call) {
  const bool has_narrow = std::ranges::any_of(tensors_in(call.arguments), is_narrow);
  Stack wide = call.wide_arguments();
  // The real op tells the dtypes and the strides of the results.
  const auto type = known_result_type(call);
  const bool runs_real = !has_narrow || (call.traits.has_new_results && !type);
  Stack real = runs_real ? call.run(call.arguments) : Stack();
  if (!has_narrow &&
      (!call.traits.has_new_results || std::ranges::none_of(tensors_in(real), is_narrow)))
    return real;

  const at::Tensor rounded = DigitMeter::instance().rounded_result(call);
  const DType lineage = call.lineage();
  std::vector<Roundings> sources;
  for (std::size_t i = 0; i < std::max<std::size_t>(call.written.size(), 1); ++i)
    sources.push_back({copied_digits(call, i), lineage});
  Stack results;
  try {
    ask_for_float64(call, wide, real);
    results = run_wide(call, std::move(wide), real);
  } catch (const c10::Error&) {
    // If the fault is the job's, the real op throws the error that the job would have got.
    results = runs_real ? real : call.run(call.arguments);
    widen_written(call, {Use::updated, Use::overwritten});
    add_op_leak(call, results);
    return results;
  }
  for (std::size_t i = 0; i < call.written.size(); ++i)
    call.store.round_back(call.written[i].real, call.written[i].wide, sources[i]);
  widen_written(call, {Use::real});
  const auto exact = rounded.defined() ? tensors_in(results) : std::vector<at::Tensor>();
  const auto& returns = call.op.schema().returns();
  for (std::size_t i = 0; i < results.size(); ++i) {
    results[i] =
        returns[i].alias_info() != nullptr || !call.traits.has_new_results
            ? call.with_real_tensors(results[i])
            : real_result(call, results[i], type ? c10::IValue() : real[i], type, sources[0]);
  }
  if (!exact.empty())
    DigitMeter::instance().add(call, rounded, exact[0], tensors_in(results).at(0));
  if (rounds_integers(call)) {
    const at::Tensor& result = results.front().toTensor();
    if (is_narrow(result) && result.itemsize() <= 2) call.store.widen(result);
  }
  return results;
}

}  // namespace

Stack run_op(TwinCall call) {
  using enum OpTraits::Kind;
  const OpTraits& traits = call.traits;
  const auto tensors = tensors_in(call.arguments);
  if (!std::ranges::all_of(tensors, is_dense)) {
    // The ops inside a sparse kernel get twins, and its own writes show as a leak.
    {
      const RealOpsGuard real_ops;
      for (const at::Tensor& tensor : call.tensors({Use::updated})) {
        if (call.store.is_inside_step() && is_narrow(tensor))
          std::ignore = call.store.target(tensor);
      }
    }
    return call.run(std::move(call.arguments));
  }
  const RealOpsGuard real_ops;
  const auto has_twin = [&](const at::Tensor& tensor) { return call.store.has_twin(tensor); };
  if (!call.store.is_inside_step() && std::ranges::none_of(tensors, has_twin))
    return call.run(std::move(call.arguments));
  if (traits.kind == allocates) return allocate(call);
  if (traits.kind == lifts) return lift(call);
  if (traits.kind == marks) return mark(call);
  if (copies_whole_storage(call)) return copy_storage(call);
  if (traits.kind == draws &&
      !(traits.dropout_rate && call.arguments[*traits.dropout_rate].toDouble() == 0))
    return draw(call);
  return compute(call);
}

}  // namespace ttrace::twins
