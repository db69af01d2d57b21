#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace ttrace {

/// The processes that share one comparison: MPI ranks, or the ranks of a training job.
///
/// Every rank makes the same calls in the same order, with spans of the same size, from one
/// thread. Each call leaves the same bits on all ranks. A failure throws `Error`.
class Communicator {
 public:
  Communicator() = default;
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  virtual ~Communicator() = default;

  [[nodiscard]] virtual int rank() const = 0;
  [[nodiscard]] virtual int size() const = 0;

  /// Replaces each value with its sum over the ranks.
  virtual void all_reduce_sum(std::span<double> values) = 0;
  /// Replaces each value with its maximum over the ranks.
  virtual void all_reduce_max(std::span<std::int64_t> values) = 0;
  virtual void broadcast(std::span<std::byte> bytes, int root) = 0;
};

}  // namespace ttrace
