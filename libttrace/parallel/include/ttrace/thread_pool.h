#pragma once

#include <atomic>
#include <cstddef>
#include <exception>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace ttrace {

/// Runs the iterations of a loop on worker threads and the caller. Workers start on first use.
/// Not OpenMP, whose runtime a process shares with torch and which does not survive a fork.
class ThreadPool {
 public:
  /// `threads` includes the calling thread.
  explicit ThreadPool(int threads) : threads_(threads) {}
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ~ThreadPool();

  /// Calls `task` with each number below `count`, and rethrows the first exception of any.
  void run(std::size_t count, const std::function<void(std::size_t)>& task);

 private:
  void serve(std::uint32_t seen);
  void take_tasks();

  int threads_;
  std::vector<std::thread> workers_;
  const std::function<void(std::size_t)>* task_ = nullptr;  ///< Null tells the threads to end.
  std::size_t count_ = 0;
  std::atomic<std::size_t> next_ = 0;
  std::atomic<std::uint32_t> generation_ = 0;  ///< Counts the calls of `run`.
  std::atomic<std::uint32_t> busy_ = 0;
  std::mutex mutex_;
  std::exception_ptr failure_;
};

/// The cores that this process may use, up to 16: more would only wait for memory.
[[nodiscard]] int default_threads();

}  // namespace ttrace
