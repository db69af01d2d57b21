#pragma once

#include <map>
#include <mutex>

#include "ttrace/twins.h"

namespace ttrace {

/// Hands one step's twins to the collector, each with the precision that leaks have left it.
/// Thread-safe.
class TwinTaps {
 public:
  TwinTaps();

  [[nodiscard]] ExactValues values_of(Role role, const at::Tensor& tensor);
  /// A microbatch does not depend on the ones before it, nor on their leaks. A comparison carries
  /// those on to all tensors that come later in the step.
  void begin_microbatch();

  [[nodiscard]] static std::map<std::string, std::string> facts();

 private:
  std::mutex mutex_;
  DType inherited_ = DType::f64;  ///< From the steps before.
  DType current_ = DType::f64;
};

}  // namespace ttrace
