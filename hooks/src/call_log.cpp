#include "ttrace/call_log.h"

#include <torch/csrc/autograd/function.h>

#include <ranges>

#include "ttrace/gradient_taps.h"

namespace ttrace {

/// The forward call that made the running autograd node, which gives a recomputation its
/// microbatch. A checkpoint around a whole call makes its node just before that call.
const Call* CallLog::origin_of_current_node() const {
  const auto node = torch::autograd::get_current_node();
  if (!node) return nullptr;
  const Call* following = nullptr;
  for (const NodeRange& range : node_ranges_ | std::views::reverse) {
    if (range.thread != node->thread_id()) continue;
    const Call* call = &calls_[static_cast<std::size_t>(range.row)];
    if (range.begin > node->sequence_nr()) {
      following = range.begin == node->sequence_nr() + 1 ? call : nullptr;
    } else {
      return node->sequence_nr() < range.end || following == nullptr ? call : following;
    }
  }
  return following;
}

CallLog::Entry CallLog::enter(Call call) {
  const std::scoped_lock lock(mutex_);
  std::vector<int>& stack = stacks_[std::this_thread::get_id()];
  const int row = static_cast<int>(calls_.size());
  call.recomputed = torch::autograd::get_current_graph_task_id() != -1;
  const Call* parent = stack.empty() ? nullptr : &calls_[static_cast<std::size_t>(stack.back())];
  if (parent != nullptr && parent->recomputed == call.recomputed) {
    call.parent = stack.back();
    call.microbatch = parent->microbatch;
    call.chunk = parent->chunk;
  } else {
    Chunk& chunk = chunks_[call.chunk];
    if (!call.recomputed) {
      // A script may call the model's submodules one by one, and never the root.
      if (chunk.microbatch < 0) chunk.first_module = call.module;
      if (chunk.first_module == call.module) ++chunk.microbatch;
    }
    const Call* origin = call.recomputed ? origin_of_current_node() : nullptr;
    call.microbatch = origin != nullptr ? origin->microbatch : std::max(chunk.microbatch, 0);
    node_ranges_.push_back(
        {.thread = at::RecordFunction::currentThreadId(), .begin = next_sequence_nr(), .row = row});
  }
  call.index = counts_[{call.module, call.chunk, call.microbatch, call.recomputed}]++;
  call.entered = call.left = clock_++;
  stack.push_back(row);
  calls_.push_back(call);
  return {row, std::move(call)};
}

void CallLog::leave(int row) {
  const std::scoped_lock lock(mutex_);
  if (std::erase(stacks_[std::this_thread::get_id()], row) == 0) return;
  Call& call = calls_.at(static_cast<std::size_t>(row));
  call.left = clock_++;
  if (call.parent >= 0) return;
  auto newest_first = node_ranges_ | std::views::reverse;
  std::ranges::find(newest_first, row, &NodeRange::row)->end = next_sequence_nr();
}

CallLog::Entry CallLog::add_leaf(const Entry& parent, std::string_view name, std::string type) {
  const std::scoped_lock lock(mutex_);
  Call call = parent.call;
  call.module = join_name(call.module, name);
  call.type = std::move(type);
  call.parent = parent.row;
  call.index = counts_[{call.module, call.chunk, call.microbatch, call.recomputed}]++;
  call.entered = call.left = clock_++;
  calls_.push_back(call);
  return {static_cast<int>(calls_.size()) - 1, std::move(call)};
}

std::optional<CallLog::Entry> CallLog::current() const {
  const std::scoped_lock lock(mutex_);
  const auto stack = stacks_.find(std::this_thread::get_id());
  if (stack == stacks_.end() || stack->second.empty()) return std::nullopt;
  return Entry{stack->second.back(), calls_[static_cast<std::size_t>(stack->second.back())]};
}

std::optional<CallLog::Entry> CallLog::last_outermost() const {
  const std::scoped_lock lock(mutex_);
  if (node_ranges_.empty()) return std::nullopt;
  return Entry{node_ranges_.back().row, calls_[static_cast<std::size_t>(node_ranges_.back().row)]};
}

std::vector<Call> CallLog::calls() const {
  const std::scoped_lock lock(mutex_);
  return calls_;
}

void CallLog::clear() {
  const std::scoped_lock lock(mutex_);
  calls_ = std::vector<Call>();
  node_ranges_ = std::vector<NodeRange>();
  stacks_.clear();
  counts_.clear();
}

}  // namespace ttrace
