#pragma once

#include <atomic>
#include <cstddef>
#include <exception>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace ttrace {

/// Threads that run the rounds of a loop together with their owner. They start on first use.
/// Not OpenMP, whose runtime a process shares with torch and which does not survive a fork.
class Workers {
 public:
  /// `threads` counts the owner's.
  explicit Workers(int threads) : threads_(threads) {}
  Workers(const Workers&) = delete;
  Workers& operator=(const Workers&) = delete;
  ~Workers();

  /// Calls `round` with each number below `count`, and rethrows the first exception of any.
  void run(std::size_t count, const std::function<void(std::size_t)>& round);

 private:
  void serve(std::uint32_t seen);
  void take_rounds();

  int threads_;
  std::vector<std::thread> started_;
  const std::function<void(std::size_t)>* round_ = nullptr;  ///< Null tells the threads to end.
  std::size_t count_ = 0;
  std::atomic<std::size_t> next_ = 0;
  std::atomic<std::uint32_t> loops_ = 0;
  std::atomic<std::uint32_t> busy_ = 0;
  std::mutex mutex_;
  std::exception_ptr failure_;
};

/// The cores that this process may use, up to as many as memory can keep busy.
[[nodiscard]] int default_threads();

}  // namespace ttrace
