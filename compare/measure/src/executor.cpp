#include "measure/executor.h"

#include <algorithm>
#include <utility>

namespace ttrace {
namespace {

constexpr std::int64_t kMinForThreads = 1 << 17;
constexpr std::size_t kMaxRecent = 32;

}  // namespace

bool Executor::takes(std::size_t index, std::size_t count, std::span<const int> able) const {
  const auto processes =
      able.empty() ? static_cast<std::size_t>(communicator_.size()) : able.size();
  const auto turn = ((index * processes / count) + passes_) % processes;
  return communicator_.rank() == (able.empty() ? static_cast<int>(turn) : able[turn]);
}

void Executor::run(std::size_t count, std::int64_t elements,
                   const std::function<void(std::size_t)>& task) {
  if (elements >= kMinForThreads) return pool_.run(count, task);
  for (std::size_t i = 0; i < count; ++i) task(i);
}

const std::any* Executor::recall(std::uint64_t key) const {
  const auto found = std::ranges::find(recent_, key, &decltype(recent_)::value_type::first);
  return found == recent_.end() ? nullptr : &found->second;
}

void Executor::remember(std::uint64_t key, std::any result) {
  if (recent_.size() == kMaxRecent) recent_.pop_back();
  recent_.emplace_front(key, std::move(result));
}

}  // namespace ttrace
