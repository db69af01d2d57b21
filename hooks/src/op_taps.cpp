#include "ttrace/op_taps.h"

#include <algorithm>

#include "ttrace/gradient_taps.h"

namespace ttrace {

std::optional<OpTaps::Origin> OpTaps::forward_origin(const OpObserver::Op& op) const {
  auto call = state_.log.current();
  if (!call) {
    // Outside the model, the code that builds on its output is the loss.
    const auto tracked = [](const at::Tensor& tensor) { return tensor.requires_grad(); };
    if (!c10::GradMode::is_enabled() || std::ranges::none_of(tensors_in(op.arguments), tracked)) {
      return std::nullopt;
    }
    call = state_.log.last_outermost();
    if (call) call->call.module.clear();
  }
  if (!call || !modules_.contains(call->call.module)) return std::nullopt;
  return Origin{*call, state_.source_line()};
}

std::optional<OpTaps::Origin> OpTaps::backward_origin() const {
  const auto node = torch::autograd::get_current_node();
  std::optional<Origin> origin;
  {
    const std::scoped_lock lock(mutex_);
    const auto found = origins_.find({node->thread_id(), node->sequence_nr()});
    if (found != origins_.end()) origin = found->second;
  }
  // A Python autograd function has source lines of its own. Built-in nodes' names end in a digit.
  if (origin && node->name().ends_with("Backward")) {
    if (auto line = state_.source_line(); !line.empty()) origin->line = std::move(line);
  }
  return origin;
}

OpObserver::After OpTaps::before(const OpObserver::Op& op) {
  const bool collective = op.name.starts_with("c10d::");
  if (modules_.empty() || state_.collector == nullptr || !(op.outermost || collective)) return {};
  const bool backward = torch::autograd::get_current_node() && !state_.log.current();
  const auto origin = backward ? backward_origin() : forward_origin(op);
  if (!origin) return {};
  const bool stored = !op.is_function() && (backward || !origin->call.call.recomputed);
  const auto store = stored ? record(op, *origin, backward) : OpObserver::After();
  return [=, this, first = next_sequence_nr()](std::span<const c10::IValue> results) {
    if (store) store(results);
    const std::scoped_lock lock(mutex_);
    for (auto node = first; node < next_sequence_nr(); ++node) {
      origins_.try_emplace({at::RecordFunction::currentThreadId(), node}, *origin);
    }
  };
}

void OpTaps::note_call(const std::string& child) {
  if (modules_.empty() || state_.collector == nullptr) return;
  if (torch::autograd::get_current_graph_task_id() != -1) return;  // A recomputation.
  const auto parent = state_.log.current();
  if (parent && modules_.contains(parent->call.module))
    state_.log.add_leaf(*parent, kOpModule, "call " + child + "\n" + state_.source_line());
}

/// A tensor's path is "position@storage", so that an in-place change can be followed.
OpObserver::After OpTaps::record(const OpObserver::Op& op, const Origin& origin, bool backward) {
  const bool collective = op.name.starts_with("c10d::");
  const std::string what = collective ? describe_collective(op) : std::string(op.name);
  CallLog::Entry parent = origin.call;
  parent.call.recomputed = false;
  const auto entry = state_.log.add_leaf(parent, backward ? kBackwardOpModule : kOpModule,
                                         what + "\n" + origin.line);
  const auto add = [this, entry](std::span<const c10::IValue> values, Role role, bool with_values) {
    int position = 0;
    for (const at::Tensor& tensor : tensors_in(values)) {
      if (!tensor.is_floating_point()) continue;
      const LocalTensor local = to_local(tensor, state_.unwrap);
      if (!local.tensor.has_storage()) continue;
      const auto storage = std::hash<const void*>()(local.tensor.storage().unsafeGetStorageImpl());
      Record record =
          state_.record_of(entry, role, std::to_string(position++) + "@" + std::to_string(storage));
      if (!with_values) record.missing = "it is not yet written";
      state_.collector->add(std::move(record), local);
    }
  };
  // Of a collective inside another op, only the description is recorded.
  if (!op.outermost) return {};
  const bool allocates = op.name.find("empty") != std::string_view::npos;
  add(op.arguments, Role::input, true);
  // A collective returns before its result exists. The op that uses the result records it.
  if (collective) add(op.arguments, Role::output, false);
  if (collective || allocates) return {};
  return [add](std::span<const c10::IValue> results) { add(results, Role::output, true); };
}

}  // namespace ttrace
