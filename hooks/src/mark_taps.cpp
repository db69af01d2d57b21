#include <ATen/Context.h>
#include <ATen/core/function_schema.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/zeros.h>
#include <torch/csrc/autograd/graph_task.h>

#include <algorithm>
#include <array>

#include "ttrace/op_taps.h"

namespace ttrace {
namespace {

/// A top-k with a larger k is a sort or a search, and not MoE routing.
constexpr std::int64_t kMaxTopK = 127;

/// The rate of an op that is nothing but a dropout in training mode.
std::optional<double> dropout_rate(const OpObserver::Op& op) {
  const auto& a = op.arguments;
  const bool drops = op.name.find("dropout") != std::string_view::npos && a.size() == 3 &&
                     a[0].isTensor() && a[1].isDouble() && !(a[2].isBool() && !a[2].toBool());
  return drops ? std::optional(a[1].toDouble()) : std::nullopt;
}

/// The rate of a dropout inside a larger op, such as fused attention or a recurrent network.
double fused_dropout_rate(const OpObserver::Op& op) {
  const auto is_rate = [](const c10::IValue& value) {
    return value.isDouble() && value.toDouble() > 0 && value.toDouble() <= 1;
  };
  if (op.is_function() || std::ranges::none_of(op.arguments, is_rate)) return 0;
  const auto schema = op.function->operator_schema();
  if (!schema || schema->arguments().size() != op.arguments.size()) return 0;
  double rate = 0;
  for (std::size_t i = 0; i < op.arguments.size(); ++i) {
    const std::string& name = schema->arguments()[i].name();
    const c10::IValue& value = op.arguments[i];
    if (name == "train" && value.isBool() && !value.toBool()) return 0;
    if ((name == "dropout_p" || name == "dropout") && is_rate(value)) rate = value.toDouble();
  }
  return rate;
}

bool is_random(const OpObserver::Op& op) {
  constexpr std::array kPrefixes = {"aten::bernoulli", "aten::rand",        "aten::uniform",
                                    "aten::normal",    "aten::multinomial", "aten::exponential"};
  return std::ranges::any_of(kPrefixes, [&](auto prefix) { return op.name.starts_with(prefix); });
}

/// Whether the op is one of these ATen ops, in place or not.
bool is_among(const OpObserver::Op& op, std::span<const std::string_view> names) {
  constexpr std::string_view kPrefix = "aten::";
  if (!op.name.starts_with(kPrefix)) return false;
  const auto name = op.name.substr(kPrefix.size());
  return std::ranges::count(names, name.substr(0, name.find_last_not_of('_') + 1)) > 0;
}

// The ops whose gradient jumps. Composite ops, such as `relu6` and `l1_loss`, call one of them.
constexpr std::string_view kElementwiseKinks[] = {
    "relu",      "leaky_relu", "_prelu_kernel", "rrelu_with_noise", "threshold",  "elu",
    "hardtanh",  "hardswish",  "hardsigmoid",   "hardshrink",       "softshrink", "clamp",
    "clamp_min", "clamp_max",  "abs",           "maximum",          "minimum",    "fmax",
    "fmin"};
constexpr std::string_view kSelections[] = {"max",
                                            "min",
                                            "amax",
                                            "amin",
                                            "aminmax",
                                            "sort",
                                            "median",
                                            "nanmedian",
                                            "kthvalue",
                                            "cummax",
                                            "cummin",
                                            "max_pool1d",
                                            "max_pool2d",
                                            "max_pool3d",
                                            "max_pool2d_with_indices",
                                            "max_pool3d_with_indices",
                                            "adaptive_max_pool2d",
                                            "adaptive_max_pool3d",
                                            "fractional_max_pool2d",
                                            "fractional_max_pool3d",
                                            "multi_margin_loss",
                                            "multilabel_margin_loss"};
constexpr std::string_view kNorms[] = {
    "linalg_vector_norm", "linalg_norm", "norm", "_foreach_norm", "dot", "vdot", "sum"};

/// Whether a gradient will come back through the op. ELU is smooth if its alpha is 1.
bool is_differentiated(const OpObserver::Op& op) {
  if (op.name.starts_with("aten::elu") && op.arguments.at(1).toScalar().toDouble() == 1)
    return false;
  const auto tracked = [](const at::Tensor& tensor) { return tensor.requires_grad(); };
  return (c10::GradMode::is_enabled() && std::ranges::any_of(tensors_in(op.arguments), tracked)) ||
         (op.name.starts_with("aten::relu") && is_in_custom_function());
}

/// Whether the op may round its FP32 operands to TF32. cuDNN does by default, and cuBLAS does not.
bool may_use_tf32(const OpObserver::Op& op) {
  constexpr std::array kProducts = {"aten::mm",      "aten::addmm",  "aten::bmm",
                                    "aten::baddbmm", "aten::addbmm", "aten::_addmm_activation"};
  const auto& a = op.arguments;
  if (a.empty() || !a[0].isTensor()) return false;
  const at::Tensor& first = a[0].toTensor();
  if (!first.defined() || !first.is_cuda() || first.scalar_type() != at::kFloat) return false;
  if (op.name.starts_with("aten::cudnn_convolution"))
    return !a.back().isBool() || a.back().toBool();  // `allow_tf32`
  try {
    if (op.name == "aten::_cudnn_rnn") return at::globalContext().allowTF32CuDNN();
    return std::ranges::count(kProducts, op.name) > 0 && at::globalContext().allowTF32CuBLAS();
  } catch (const c10::Error&) {
    return true;  // Both getters throw once `fp32_precision` has been set.
  }
}

}  // namespace

OpObserver::After MarkTaps::before(const OpObserver::Op& op) {
  if (!tf32_ && may_use_tf32(op)) tf32_ = true;
  note_kink(op);
  if (op.name == "aten::native_layer_norm") note_coarse_sum(op);
  if (!op.outermost) return {};
  const auto parent = state_.log.current();
  if (!parent) {
    note_outside_model(op);
    return {};
  }
  const bool is_choice = op.name == "aten::topk" || op.name == "aten::argmax";
  const auto rate = dropout_rate(op);
  if (rate == 0 && without_dropout_ && state_.collector != nullptr) {
    const auto mark = state_.log.add_leaf(*parent, kDropoutOffModule, state_.source_line());
    state_.collector->add(state_.record_of(mark, Role::input, ""),
                          to_local(op.arguments[0].toTensor(), state_.unwrap));
  }
  const double fused_rate = fused_dropout_rate(op);
  if (!is_choice && !(rate > 0) && fused_rate == 0 && !is_random(op)) return {};
  if (fused_rate > 0) add_fact("dropout_rate:" + parent->call.module, c10::str(fused_rate));
  if (is_choice) return record_choice(op, *parent);
  if (!is_random(op)) add_fact("dropout", parent->call.module);
  if (rate > 0) return record_dropout(op.arguments[0].toTensor(), *parent);
  return [this, parent](std::span<const c10::IValue> results) {
    // Ignore scalar draws (LayerDrop): a skipped layer already shows in the call log.
    const auto drawn = tensors_in(results);
    if (!drawn.empty() && drawn.front().numel() > 1)
      state_.log.add_leaf(*parent, kRandomModule, "");
  };
}

void MarkTaps::note_kink(const OpObserver::Op& op) {
  const bool selects = is_among(op, kSelections);
  if ((!selects && !is_among(op, kElementwiseKinks)) || !is_differentiated(op)) return;
  const auto call = state_.log.current();
  const std::scoped_lock lock(mutex_);
  std::string& kind = facts_["kink:" + (call ? call->call.module : "")];
  if (selects || kind.empty()) kind = selects ? "selection" : "elementwise";
}

/// On a CPU, LayerNorm adds its parameters' gradients up row by row, in its input's dtype.
void MarkTaps::note_coarse_sum(const OpObserver::Op& op) {
  const at::Tensor& input = op.arguments[0].toTensor();
  const auto call =
      input.is_cpu() && input.element_size() == 2 ? state_.log.current() : std::nullopt;
  if (!call) return;
  const auto row_dims = input.dim() - std::ssize(op.arguments[1].toListRef());
  add_fact("coarse_sum:" + call->call.module,
           std::to_string(c10::multiply_integers(input.sizes().slice(0, row_dims))));
}

void MarkTaps::note_outside_model(const OpObserver::Op& op) {
  if (torch::autograd::get_current_graph_task_id() != -1) return;
  if (is_random(op)) add_fact("draws_outside_model", "1");
  const auto may_be_gradient = [](const at::Tensor& tensor) {
    return tensor.is_floating_point() && !tensor.requires_grad();
  };
  if (is_among(op, kNorms) && std::ranges::any_of(tensors_in(op.arguments), may_be_gradient))
    add_fact("takes_norms", "1");
}

void MarkTaps::add_fact(const std::string& key, const std::string& module) {
  const std::scoped_lock lock(mutex_);
  facts_.try_emplace(key, module.empty() ? "<model>" : module);
}

/// A choice is stored in the shape of its scores, so that it has their layout: 0 where a score was
/// not chosen, and counting down from k where it was.
OpObserver::After MarkTaps::record_choice(const OpObserver::Op& op, const CallLog::Entry& parent) {
  const bool top_k = op.name == "aten::topk";
  const c10::IValue& dim_argument = op.arguments[top_k ? 2 : 1];
  const LocalTensor scores = to_local(op.arguments[0].toTensor(), state_.unwrap);
  if (!dim_argument.isInt() || !scores.tensor.is_floating_point() || scores.tensor.dim() == 0)
    return {};
  const bool sorted = !top_k || op.arguments[4].toBool();
  return [=, this, dim = dim_argument.toInt()](std::span<const c10::IValue> results) {
    if (results.empty()) return;
    at::Tensor indices = to_local(results.back().toTensor(), state_.unwrap).tensor;
    const UnobservedGuard unobserved;
    if (indices.dim() < scores.tensor.dim()) indices = indices.unsqueeze(dim);
    const auto k = indices.size(dim);
    if (k > kMaxTopK) return;
    const auto bytes = scores.tensor.options().dtype(at::kChar);
    const at::Tensor last = indices.movedim(dim, -1);
    const at::Tensor order = at::arange(k, 0, -1, bytes);
    const at::Tensor chosen = at::zeros(scores.tensor.movedim(dim, -1).sizes(), bytes)
                                  .scatter_(-1, last, order.expand_as(last))
                                  .movedim(-1, dim);

    const auto mark = state_.log.add_leaf(parent, kTopkModule, sorted ? "" : "unsorted");
    add_fact("choice", parent.call.module);
    const Record record = state_.record_of(mark, Role::output, "");
    at::Tensor replayed = state_.alterations.substitute(mark.call, record.id, chosen);
    if (replayed.defined() && !replayed.ne(0).sum(dim).eq(k).all().item<bool>())
      replayed = at::Tensor();
    if (state_.collector != nullptr) {
      state_.collector->add(state_.record_of(mark, Role::input, ""), scores);
      state_.collector->add(record, {chosen, scores.layout}, replayed);
    }
    if (!replayed.defined()) return;
    // Autograd has saved these very tensors, so the backward pass follows the new choice too.
    overwrite(indices, std::get<1>(replayed.topk(k, dim)));
    if (top_k) {
      overwrite(to_local(results.front().toTensor(), state_.unwrap).tensor,
                scores.tensor.gather(dim, indices));
    }
  };
}

/// The mask is 1 where an element was kept, -1 where it was dropped, and 0 where it was 0 before.
OpObserver::After MarkTaps::record_dropout(const at::Tensor& input, const CallLog::Entry& parent) {
  const auto mark = state_.log.add_leaf(parent, kDropoutModule, state_.source_line());
  if (state_.collector == nullptr) return {};
  const LocalTensor local = to_local(input, state_.unwrap);
  state_.collector->add(state_.record_of(mark, Role::input, ""), local);
  const UnobservedGuard unobserved_here;
  return [this, mark, nonzero = local.tensor.ne(0)](std::span<const c10::IValue> results) {
    if (results.empty()) return;
    LocalTensor mask = to_local(results.front().toTensor(), state_.unwrap);
    const UnobservedGuard unobserved;
    if (mask.tensor.sizes() != nonzero.sizes()) return;
    mask.tensor = mask.tensor.ne(0).to(at::kChar).mul(2).sub(1).mul(nonzero);
    state_.collector->add(state_.record_of(mark, Role::output, ""), mask);
  };
}

std::map<std::string, std::string> MarkTaps::facts() const {
  const std::scoped_lock lock(mutex_);
  auto facts = facts_;
  if (tf32_) facts["arithmetic:tensorfloat32"] = "1";
  return facts;
}

}  // namespace ttrace
