#pragma once

#include <ATen/core/Tensor.h>

#include <atomic>
#include <mutex>
#include <span>

#include "ttrace/record.h"
#include "ttrace/run.h"

namespace ttrace {

/// Decides which of a step's tensors are sketched, and how. Thread-safe.
class SketchPolicy {
 public:
  SketchPolicy() = default;
  explicit SketchPolicy(const Run& run)
      : sketches_(run.sketching == Sketching::always),
        watches_size_(run.sketching == Sketching::if_large),
        whole_(run.whole),
        keeps_weights_(run.keeps_weights) {}
  SketchPolicy(const SketchPolicy&) = delete;
  SketchPolicy& operator=(const SketchPolicy&) = delete;

  /// The record must have its dtype and its shape.
  [[nodiscard]] SketchForm form_of(const Record& record);

 private:
  std::atomic<bool> sketches_ = false;
  bool watches_size_ = false;
  std::set<std::string> whole_;
  bool keeps_weights_ = false;
  std::atomic<std::int64_t> activation_bytes_ = 0;
  std::mutex mutex_;
  std::map<std::string, DType> weight_dtypes_;  ///< By parameter, as the forward pass used it.
};

// Call these only while an `UnobservedGuard` lives.

/// The sums for a record's sketch, on the tensor's own device. It does not wait for the device.
[[nodiscard]] std::vector<at::Tensor> sum_for_sketch(const Record& record,
                                                     const at::Tensor& tensor);

/// The sums of `after - before`, with samples of the type `wide`.
[[nodiscard]] std::vector<at::Tensor> subtract_sums(std::span<const at::Tensor> after,
                                                    std::span<const at::Tensor> before,
                                                    at::ScalarType wide);

/// The bytes to store, from sums that are on the host.
[[nodiscard]] std::vector<std::byte> finish_sketch(const Record& record,
                                                   std::span<const at::Tensor> sums);

}  // namespace ttrace
