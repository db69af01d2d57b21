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

bool is_dropout(const OpObserver::Op& op) {
  const auto& a = op.arguments;
  return op.name.find("dropout") != std::string_view::npos && a.size() == 3 && a[0].isTensor() &&
         a[1].isDouble() && a[1].toDouble() > 0 && !(a[2].isBool() && !a[2].toBool());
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

/// Whether the op's gradient jumps at some value of its input.
bool is_nonsmooth(const OpObserver::Op& op) {
  constexpr std::array kParts = {"relu",    "threshold", "hard",   "clamp", "clip",   "abs",
                                 "l1_loss", "max_pool",  "::max",  "::min", "::amax", "::amin",
                                 "::sort",  "median",    "margin", "hinge"};
  const auto named = [&](auto part) { return op.name.find(part) != std::string_view::npos; };
  return !op.arguments.empty() && op.arguments[0].isTensor() &&
         op.arguments[0].toTensor().defined() && op.arguments[0].toTensor().requires_grad() &&
         c10::GradMode::is_enabled() && std::ranges::any_of(kParts, named);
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
  if (op.name == "aten::copy_") note_cast(op.arguments[0].toTensor(), op.arguments[1].toTensor());
  if (!tf32_ && may_use_tf32(op)) tf32_ = true;
  if (!op.outermost) return {};
  const auto parent = state_.log.current();
  if (is_nonsmooth(op))
    add_fact("kink:" + (parent ? parent->call.module : ""), std::string(op.name));
  const bool is_choice = op.name == "aten::topk" || op.name == "aten::argmax";
  if (!parent) return {};
  const double fused_rate = fused_dropout_rate(op);
  if (!is_choice && !is_dropout(op) && fused_rate == 0 && !is_random(op)) return {};
  if (fused_rate > 0) add_fact("dropout_rate:" + parent->call.module, c10::str(fused_rate));
  if (is_choice) return record_choice(op, *parent);
  if (!is_random(op)) add_fact("dropout", parent->call.module);
  if (is_dropout(op)) return record_dropout(op.arguments[0].toTensor(), *parent);
  return [this, parent](std::span<const c10::IValue> results) {
    // Ignore scalar draws (LayerDrop): a skipped layer already shows in the call log.
    const auto drawn = tensors_in(results);
    if (!drawn.empty() && drawn.front().numel() > 1)
      state_.log.add_leaf(*parent, kRandomModule, "");
  };
}

void MarkTaps::note_cast(const at::Tensor& target, const at::Tensor& source) {
  const auto to = dtype_of(target.scalar_type());
  const auto from = dtype_of(source.scalar_type());
  if (!to || !from || !is_floating(*from) || epsilon(*to) <= epsilon(*from) || source.numel() < 2) {
    return;
  }
  const auto call = state_.log.current();
  if (!call && torch::autograd::get_current_graph_task_id() == -1) return;
  add_fact((call ? "cast:" : "backward_cast:") + std::string(to_string(*to)),
           call ? call->call.module : "");
  const std::scoped_lock lock(mutex_);
  if (call && size_of(*to) == 1) quantizing_.insert(call->row);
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
    const at::Tensor order = at::arange(k, 0, -1, bytes).clamp_max(sorted ? k : 1);
    const at::Tensor chosen = at::zeros(scores.tensor.movedim(dim, -1).sizes(), bytes)
                                  .scatter_(-1, last, order.expand_as(last))
                                  .movedim(-1, dim);

    const auto mark = state_.log.add_leaf(parent, kTopkModule, "");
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

bool MarkTaps::quantizes(int row) const {
  const std::scoped_lock lock(mutex_);
  return quantizing_.contains(row);
}

std::map<std::string, std::string> MarkTaps::facts() const {
  const std::scoped_lock lock(mutex_);
  auto facts = facts_;
  if (tf32_) facts["arithmetic:tensorfloat32"] = "1";
  return facts;
}

}  // namespace ttrace
