#pragma once

#include "catalog.h"

/// Passes over the values of one run. The crew shares each of them out.
namespace ttrace {

/// A constant, such as a zero bias, fits any layout and so fixes none.
[[nodiscard]] bool is_constant(const Tensor& tensor);
[[nodiscard]] bool is_finite(const Tensor& tensor);
[[nodiscard]] bool is_all_nan(const Tensor& tensor);
[[nodiscard]] bool is_zero(std::span<const Shard> shards);
/// The 16-bit format that holds all values of a wider tensor exactly, if one does.
[[nodiscard]] std::optional<DType> hidden_format(const Tensor& tensor);

/// Throws `Error` if any tensor fails its checksum. It reads only what no pass has hashed yet.
void verify_values(std::span<const TraceFile> files);

}  // namespace ttrace
