#include "ttrace/thread_pool.h"

#include <sched.h>

#include <algorithm>
#include <chrono>
#include <system_error>
#include <utility>

namespace ttrace {
namespace {

constexpr int kMaxDefaultThreads = 16;

/// The next loop is usually due sooner than a sleeping thread would wake.
void spin_then_wait(const std::atomic<std::uint32_t>& value, std::uint32_t seen) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::microseconds(200);
  while (value == seen && std::chrono::steady_clock::now() < deadline) std::this_thread::yield();
  value.wait(seen);
}

}  // namespace

ThreadPool::~ThreadPool() {
  task_ = nullptr;
  ++generation_;
  generation_.notify_all();
  for (std::thread& thread : workers_) thread.join();
}

void ThreadPool::run(std::size_t count, const std::function<void(std::size_t)>& task) {
  if (threads_ < 2 || count < 2) {
    for (std::size_t i = 0; i < count; ++i) task(i);
    return;
  }
  try {
    while (std::ssize(workers_) + 1 < threads_)
      workers_.emplace_back(&ThreadPool::serve, this, generation_.load());
  } catch (const std::system_error&) {
    threads_ = static_cast<int>(workers_.size()) + 1;  // The system allows no more.
  }
  task_ = &task;
  count_ = count;
  next_ = 0;
  busy_ = static_cast<std::uint32_t>(workers_.size());
  ++generation_;
  generation_.notify_all();
  take_tasks();
  for (auto left = busy_.load(); left > 0; left = busy_) spin_then_wait(busy_, left);
  if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
}

void ThreadPool::serve(std::uint32_t seen) {
  for (;; ++seen) {
    spin_then_wait(generation_, seen);
    if (task_ == nullptr) return;
    take_tasks();
    --busy_;
    busy_.notify_one();
  }
}

void ThreadPool::take_tasks() {
  try {
    for (auto i = next_++; i < count_; i = next_++) (*task_)(i);
  } catch (...) {
    const std::scoped_lock lock(mutex_);
    if (!failure_) failure_ = std::current_exception();
  }
}

int default_threads() {
  cpu_set_t allowed;
  const bool known = ::sched_getaffinity(0, sizeof(allowed), &allowed) == 0;
  return known ? std::min(CPU_COUNT(&allowed), kMaxDefaultThreads) : kMaxDefaultThreads;
}

}  // namespace ttrace
