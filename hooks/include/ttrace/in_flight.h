#pragma once

#include <atomic>

#include "ttrace/op_observer.h"

namespace ttrace {

/// Puts off the recording of a tensor that an asynchronous collective is still writing, until the
/// collective is done or the job reads the tensor. Waiting for it here could deadlock, and would
/// hide a `wait` that the job lacks. Thread-safe.
class InFlightTensors {
 public:
  OpObserver::After before(const OpObserver::Op& op);
  /// Calls `record` now, unless the plain tensor is in flight.
  void when_ready(const at::Tensor& tensor, const std::function<void()>& record);
  /// Records all that was put off.
  void flush();
  /// Forgets it.
  void clear();

 private:
  struct Transfer {
    std::function<bool()> is_done;
    std::vector<at::Tensor> tensors;
    std::vector<std::function<void()>> records;

    [[nodiscard]] bool involves(const at::Tensor& tensor) const;
  };

  /// What is taken out is run and freed without the lock, because either may need the GIL.
  [[nodiscard]] std::vector<Transfer> take(const std::function<bool(const Transfer&)>& wanted);
  static void record(const std::vector<Transfer>& transfers);

  std::mutex mutex_;
  std::vector<Transfer> transfers_;
  std::atomic<bool> any_ = false;
};

}  // namespace ttrace
