#pragma once

#include <ATen/core/Tensor.h>

#include "ttrace/sink.h"

namespace ttrace {

// Call these, and the sources that they return, only while an `UnobservedGuard` lives. They copy
// with blocking calls on the current stream, which serve every kind of device.

[[nodiscard]] bool is_contiguous_on_host(const at::Tensor& tensor);

/// Fills the flat tensor `out` with the row-major elements of `tensor` from `first` on.
void copy_range(const at::Tensor& tensor, std::int64_t first, const at::Tensor& out);

/// The bytes of a strided tensor, whatever its strides and its device.
[[nodiscard]] ByteSource bytes_of(const at::Tensor& tensor);

/// The bytes of `after - before` in the type `wide`, computed piece by piece. `before` is
/// contiguous and in host memory.
[[nodiscard]] ByteSource bytes_of_update(const at::Tensor& before, const at::Tensor& after,
                                         at::ScalarType wide);

}  // namespace ttrace
