#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Event.h>

#include <deque>
#include <functional>
#include <mutex>
#include <span>

namespace ttrace {

/// Brings tensors to the host without stopping the job: on a side stream, into pinned memory. They
/// are delivered in the order in which they came. Thread-safe; use it under an `UnobservedGuard`.
class CopyQueue {
 public:
  using Deliver = std::function<void(std::span<const at::Tensor> on_host)>;

  /// With this much on its way, the next `push` waits.
  static constexpr std::int64_t kMaxBytes = std::int64_t{128} << 20;

  /// The tensors must be contiguous and on one device, and nothing may write to them any more.
  void push(std::vector<at::Tensor> tensors, Deliver deliver_to);
  /// Waits for all, and delivers them.
  void flush();
  /// Drops all that has not been delivered.
  void clear();
  [[nodiscard]] bool empty();

 private:
  struct Copy {
    std::vector<at::Tensor> sources;  ///< Kept, so that their memory is not reused too early.
    std::vector<at::Tensor> on_host;
    std::optional<c10::Event> done;
    Deliver deliver;
    std::int64_t bytes = 0;
  };

  static void start(Copy& copy);
  /// Delivers what has arrived, and waits while more than `max_bytes` are on their way.
  void deliver(std::int64_t max_bytes);

  std::mutex mutex_;
  std::deque<Copy> copies_;
  std::int64_t bytes_ = 0;
};

}  // namespace ttrace
