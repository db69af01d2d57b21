#pragma once

#include <span>

#include "ttrace/error_model.h"

namespace ttrace {

/// One result of a computation: in float64, by a trusted kernel, and by the kernel under test.
struct KernelResults {
  std::span<const double> exact;
  std::span<const double> reference;
  std::span<const double> candidate;
  std::int64_t row_length = 1;
  DType dtype = DType::f32;    ///< The coarsest that the reference computes in.
  std::int64_t reduction = 1;  ///< The longest sum that a kernel may form.
};

/// How far each kernel is from the float64 result, and how far the candidate may be.
struct KernelError {
  Statistics reference;
  Statistics candidate;
  Tolerance tolerance;
};

/// `results` is how many such comparisons share the false-alarm rate. Throws `Error` unless the
/// three are equally many whole rows.
[[nodiscard]] KernelError judge_kernel(const KernelResults& values, std::int64_t results);

}  // namespace ttrace
