#include "twins/op_traits.h"

#include <algorithm>

namespace ttrace::twins {
namespace {

using Use = OpTraits::Use;

bool is_one_of(std::string_view name, std::initializer_list<std::string_view> names) {
  return std::ranges::count(names, name) > 0;
}

bool holds_tensors(const c10::TypePtr& type) {
  return type->kind() == c10::TypeKind::TensorType ||
         std::ranges::any_of(type->containedTypes(), holds_tensors);
}

/// A list has its alias annotation on its items.
bool is_written(const c10::Argument& argument) {
  const c10::AliasInfo* alias = argument.alias_info();
  return alias != nullptr && (alias->isWrite() || std::ranges::any_of(alias->containedTypes(),
                                                                      &c10::AliasInfo::isWrite));
}

bool only_calls_others(const c10::OperatorHandle& op) {
  using enum c10::DispatchKey;
  const auto has = [&](c10::DispatchKey key) { return op.hasKernelForDispatchKey(key); };
  return has(CompositeImplicitAutograd) &&
         std::ranges::none_of(std::array{CPU, CUDA, XPU, MPS, PrivateUse1}, has);
}

bool is_view(const c10::OperatorHandle& op, std::string_view name) {
  const auto aliases = [](const c10::Argument& result) {
    return result.alias_info() != nullptr && !is_written(result);
  };
  return op.hasTag(at::Tag::inplace_view) || std::ranges::any_of(op.schema().returns(), aliases) ||
         is_one_of(name,
                   {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "lift", "set_"});
}

Use use_of(const c10::Argument& argument, std::string_view op, bool is_first) {
  const std::string& name = argument.name();
  const auto& type = argument.real_type();
  const auto& inner = type->kind() == c10::TypeKind::OptionalType ? type->containedType(0) : type;
  if (inner->kind() == c10::TypeKind::ScalarTypeType) return Use::dtype;
  if (name == "non_blocking") return Use::non_blocking;
  if (is_one_of(name, {"state_steps", "grad_scale", "found_inf", "inv_scale"}) ||
      op == "_amp_update_scale_")
    return Use::real;
  // The schemas of batch norms do not say that they write these.
  if (is_one_of(name, {"running_mean", "running_var"}) && op.find("backward") == op.npos)
    return Use::updated;
  if (is_written(argument)) {
    const bool whole = argument.is_out() || is_one_of(op, {"copy_", "fill_", "zero_",
                                                           "_foreach_copy_", "_foreach_zero_"});
    return whole ? Use::overwritten : Use::updated;
  }
  const bool shape_only = is_first && (op.ends_with("_like") || op.starts_with("new_"));
  return shape_only ? Use::shape_only : Use::read;
}

/// The schemas of c10d do not say what is written: it is the first argument.
std::optional<OpTraits> traits_of_collective(const c10::FunctionSchema& schema) {
  const auto& arguments = schema.arguments();
  if (schema.name().find("barrier") != std::string::npos || schema.returns().empty() ||
      arguments.empty() || !holds_tensors(arguments.front().type()))
    return std::nullopt;
  OpTraits traits{schema.name(), OpTraits::Kind::communicates, {arguments.size(), Use::read}};
  const bool receives =
      arguments.front().name().starts_with("output") || schema.name().starts_with("c10d::recv");
  if (schema.name() != "c10d::send")
    traits.uses.front() = receives ? Use::overwritten : Use::updated;
  return traits;
}

}  // namespace

std::optional<OpTraits> traits_of(const c10::OperatorHandle& op) {
  constexpr std::string_view kAten = "aten::";
  if (!op.hasSchema()) return std::nullopt;
  const c10::FunctionSchema& schema = op.schema();
  if (schema.name().starts_with("c10d::")) return traits_of_collective(schema);
  if (!schema.name().starts_with(kAten) || only_calls_others(op)) return std::nullopt;

  const auto name = std::string_view(schema.name()).substr(kAten.size());
  OpTraits traits{.name = schema.name()};
  for (const c10::Argument& argument : schema.arguments()) {
    if (argument.name() == "layout" && !traits.uses.empty() && traits.uses.back() == Use::dtype)
      traits.options = traits.uses.size() - 1;
    if (is_one_of(argument.name(), {"dropout_p", "dropout"}))
      traits.dropout_rate = traits.uses.size();
    traits.uses.push_back(use_of(argument, name, traits.uses.empty()));
  }
  if (op.hasKernelForDispatchKey(c10::DispatchKey::BackendSelect) != traits.options.has_value()) {
    if (!traits.options) return std::nullopt;  // It picks its backend by a rule of its own.
    traits.options.reset();                    // It takes its backend from a tensor.
  }
  traits.has_new_results = std::ranges::any_of(schema.returns(), [](const c10::Argument& result) {
    return holds_tensors(result.type()) && result.alias_info() == nullptr;
  });
  traits.is_pointwise = op.hasTag(at::Tag::pointwise);
  traits.keeps_dtype = std::ranges::count(traits.uses, Use::dtype) == 0 &&
                       (traits.is_pointwise || is_one_of(name, {"mm", "bmm", "addmm", "baddbmm"}));
  traits.rescales =
      is_one_of(name, {"mul", "mul_", "div", "div_", "_foreach_mul_", "_foreach_div_"});
  traits.copies = traits.rescales ||
                  is_one_of(name, {"copy_", "_to_copy", "clone", "cat", "stack", "_foreach_copy_"});

  if (name == "lift_fresh") {
    traits.kind = OpTraits::Kind::lifts;
  } else if (name == "record_stream") {
    traits.kind = OpTraits::Kind::marks;
  } else if (name.starts_with("empty") || name.starts_with("new_empty") || name == "resize_") {
    traits.kind = OpTraits::Kind::allocates;
  } else if (is_view(op, name) ||
             !(traits.has_new_results || std::ranges::any_of(schema.arguments(), is_written) ||
               is_one_of(name, {"_local_scalar_dense", "equal", "allclose"}))) {
    return std::nullopt;
  } else if (op.hasTag(at::Tag::nondeterministic_seeded) && name != "native_dropout") {
    traits.kind = OpTraits::Kind::draws;
  }
  return traits;
}

}  // namespace ttrace::twins
