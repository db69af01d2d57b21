#pragma once

#include <cstdint>
#include <span>

#include "ttrace/record.h"

// What ttrace refuses to write or read, so that no input can exhaust memory, stack or time.
// docs/reference/limits.md lists them. A later release may raise one, and never lowers it.
namespace ttrace {

inline constexpr int kMaxRanks = 1 << 20;
/// Tensors, calls or facts of one rank in one step.
inline constexpr int kMaxRows = 10'000'000;
inline constexpr std::int64_t kMaxTableBytes = std::int64_t{4} << 30;
/// HDF5's own limit.
inline constexpr int kMaxDims = 32;
/// Per shard. Times `kMaxRanks`, it still fits 64 bits.
inline constexpr std::int64_t kMaxElements = std::int64_t{1} << 40;
/// Per mesh or layout.
inline constexpr int kMaxAxes = 16;
/// The fused parts of a dim that are each sliced on their own.
inline constexpr int kMaxSections = 4096;
/// In bytes, for the name of a module, class, tensor or axis, and for why values are missing.
inline constexpr int kMaxNameBytes = 8192;
/// Linux allows a command line of 2 MiB by default.
inline constexpr int kMaxFactBytes = 4 << 20;
inline constexpr int kMaxCallDepth = 1000;
/// The calls of one module in one microbatch, and also the microbatches of a step.
inline constexpr int kMaxRepeats = 1'000'000;
/// The pipeline chunks of one rank.
inline constexpr int kMaxChunks = 1000;
/// The layouts that inference tries for one tensor.
inline constexpr int kMaxInferredLayouts = 1'000'000;
/// For a tensor with no declared layout: the possible meshes and sharded dims, times its ranks.
inline constexpr int kMaxPlacements = 20'000'000;

inline constexpr std::int64_t kMaxRunFileBytes = 16 << 20;
inline constexpr std::int64_t kMaxCalibrationBytes = 256 << 20;
inline constexpr int kMaxJsonDepth = 32;

inline constexpr std::int64_t kMaxYamlBytes = 1 << 20;
inline constexpr int kMaxYamlDepth = 32;
/// After aliases are expanded.
inline constexpr int kMaxYamlValues = 100'000;
inline constexpr std::int64_t kMaxYamlTextBytes = 16 << 20;

inline constexpr int kMaxCandidates = 1000;
inline constexpr int kMaxMatrixKeys = 32;
inline constexpr int kMaxCandidateNameBytes = 100;
/// Linux passes `sh -c` at most 128 KiB.
inline constexpr int kMaxCommandBytes = 100'000;

/// Each throws `Error` for what is past a limit or contradicts itself. The writer and the reader
/// both call them, so that what can be written can be read.
void check_header(const Header& header);
void check_calls(std::span<const Call> calls);
void check_record(const Record& record, std::span<const Call> calls);

}  // namespace ttrace
