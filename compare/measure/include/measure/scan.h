#pragma once

#include "graph/run_graph.h"
#include "measure/executor.h"

/// Passes over the values of one run.
namespace ttrace {

/// A constant, such as a zero bias, fits any layout and so cannot show its own.
[[nodiscard]] bool is_constant(Executor& executor, const Tensor& tensor);
[[nodiscard]] bool is_finite(Executor& executor, const Tensor& tensor);
[[nodiscard]] bool is_all_nan(Executor& executor, const Tensor& tensor);
[[nodiscard]] bool is_zero(Executor& executor, std::span<const Shard> shards);
/// The 16-bit dtype that holds all values of a wider tensor exactly, if one does.
[[nodiscard]] std::optional<DType> narrower_dtype(Executor& executor, const Tensor& tensor);

/// Throws `Error` if any tensor fails its checksum. It reads only what no pass has hashed yet.
void verify_values(Executor& executor, std::span<const TraceFile> files);

}  // namespace ttrace
