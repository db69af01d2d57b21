#include "crew.h"

#include <algorithm>
#include <utility>

namespace ttrace {
namespace {

constexpr std::int64_t kFewestForThreads = 1 << 17;
constexpr std::size_t kMostRecent = 32;

thread_local Crew* serving_crew = nullptr;

}  // namespace

Crew::Crew(int threads, Communicator& communicator, HeldValues* held)
    : communicator_(communicator),
      held_(held),
      workers_(threads > 0 ? threads : default_threads()),
      outer_(std::exchange(serving_crew, this)) {}

Crew::~Crew() {
  if (serving_crew == this) serving_crew = outer_;
}

Crew& Crew::current() {
  thread_local Crew alone;
  return serving_crew != nullptr ? *serving_crew : alone;
}

bool Crew::takes(std::size_t index, std::size_t count, std::span<const int> able) const {
  const auto members = able.empty() ? static_cast<std::size_t>(communicator_.size()) : able.size();
  const auto turn = ((index * members / count) + passes_) % members;
  return communicator_.rank() == (able.empty() ? static_cast<int>(turn) : able[turn]);
}

void Crew::run(std::size_t count, std::int64_t elements,
               const std::function<void(std::size_t)>& task) {
  if (elements >= kFewestForThreads) return workers_.run(count, task);
  for (std::size_t i = 0; i < count; ++i) task(i);
}

const std::any* Crew::recall(std::uint64_t key) const {
  const auto found = std::ranges::find(recent_, key, &decltype(recent_)::value_type::first);
  return found == recent_.end() ? nullptr : &found->second;
}

void Crew::remember(std::uint64_t key, std::any result) {
  if (!remembers_) return;
  if (recent_.size() == kMostRecent) recent_.pop_back();
  recent_.emplace_front(key, std::move(result));
}

}  // namespace ttrace
