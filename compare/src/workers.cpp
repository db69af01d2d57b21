#include "workers.h"

#include <sched.h>

#include <algorithm>
#include <chrono>
#include <system_error>
#include <utility>

namespace ttrace {
namespace {

constexpr int kMostDefaultThreads = 16;

/// The next loop is usually due sooner than a sleeping thread would wake.
void await_change(const std::atomic<std::uint32_t>& value, std::uint32_t seen) {
  const auto patience = std::chrono::steady_clock::now() + std::chrono::microseconds(200);
  while (value == seen && std::chrono::steady_clock::now() < patience) std::this_thread::yield();
  value.wait(seen);
}

}  // namespace

Workers::~Workers() {
  round_ = nullptr;
  ++loops_;
  loops_.notify_all();
  for (std::thread& thread : started_) thread.join();
}

void Workers::run(std::size_t count, const std::function<void(std::size_t)>& round) {
  if (threads_ < 2 || count < 2) {
    for (std::size_t i = 0; i < count; ++i) round(i);
    return;
  }
  try {
    while (std::ssize(started_) + 1 < threads_)
      started_.emplace_back(&Workers::serve, this, loops_.load());
  } catch (const std::system_error&) {
    threads_ = static_cast<int>(started_.size()) + 1;  // The system allows no more.
  }
  round_ = &round;
  count_ = count;
  next_ = 0;
  busy_ = static_cast<std::uint32_t>(started_.size());
  ++loops_;
  loops_.notify_all();
  take_rounds();
  for (auto left = busy_.load(); left > 0; left = busy_) await_change(busy_, left);
  if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
}

void Workers::serve(std::uint32_t seen) {
  for (;; ++seen) {
    await_change(loops_, seen);
    if (round_ == nullptr) return;
    take_rounds();
    --busy_;
    busy_.notify_one();
  }
}

void Workers::take_rounds() {
  try {
    for (auto i = next_++; i < count_; i = next_++) (*round_)(i);
  } catch (...) {
    const std::scoped_lock lock(mutex_);
    if (!failure_) failure_ = std::current_exception();
  }
}

int default_threads() {
  cpu_set_t allowed;
  const bool known = ::sched_getaffinity(0, sizeof(allowed), &allowed) == 0;
  return known ? std::min(CPU_COUNT(&allowed), kMostDefaultThreads) : kMostDefaultThreads;
}

}  // namespace ttrace
