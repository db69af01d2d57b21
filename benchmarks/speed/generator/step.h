#pragma once

#include <filesystem>

namespace ttrace::bench {

/// An imagined training job of a Megatron-style transformer.
struct Job {
  int layers = 4;
  int hidden = 64;
  int vocabulary = 256;
  int sequence = 32;
  int batch = 1;  ///< Samples in each microbatch.
  int microbatches = 2;
  int tp = 2;
  int dp = 1;
  int pp = 1;
  bool sequence_parallel = true;  ///< Otherwise the residual stream is replicated.
  bool round_off = true;
  /// The middle layer's `linear_fc2` is wrong, and so is everything computed after it.
  bool fault = false;

  [[nodiscard]] int ranks() const { return tp * dp * pp; }
  /// The job that takes the same samples on one rank, in one pass.
  [[nodiscard]] Job reference() const;
};

/// Writes what the rank would record. The values are random: nothing is computed from them.
void write_step(const std::filesystem::path& folder, const Job& job, int step, int rank);

}  // namespace ttrace::bench
