#pragma once

#include <cstdint>
#include <span>

#include "ttrace/record.h"

// What ttrace refuses to write or read, so that no input can exhaust memory, stack or time.
// docs/limits.md lists them. A later release may raise one, and never lowers it.
namespace ttrace {

inline constexpr int kMostRanks = 1 << 20;
/// Tensors, calls or facts of one rank in one step.
inline constexpr int kMostRows = 10'000'000;
inline constexpr std::int64_t kLargestTable = std::int64_t{4} << 30;
/// HDF5's own limit.
inline constexpr int kMostDims = 32;
/// Per shard. Times `kMostRanks`, it still fits 64 bits.
inline constexpr std::int64_t kMostElements = std::int64_t{1} << 40;
/// Per mesh or layout.
inline constexpr int kMostAxes = 16;
/// The fused parts of a dim that are each sliced on their own.
inline constexpr int kMostSections = 4096;
/// In bytes, for the name of a module, class, tensor or axis, and for why values are missing.
inline constexpr int kLongestName = 8192;
/// Linux allows a command line of 2 MiB by default.
inline constexpr int kLongestFact = 4 << 20;
inline constexpr int kDeepestCall = 1000;
/// The calls of one module in one microbatch, and also the microbatches of a step.
inline constexpr int kMostRepeats = 1'000'000;
/// The pipeline chunks of one rank.
inline constexpr int kMostChunks = 1000;
/// The layouts that inference tries for one tensor.
inline constexpr int kMostGuesses = 1'000'000;
/// For a tensor with no declared layout: the possible meshes and sharded dims, times its ranks.
inline constexpr int kMostPlacements = 20'000'000;

inline constexpr std::int64_t kLargestRunFile = 16 << 20;
inline constexpr std::int64_t kLargestCalibration = 256 << 20;
inline constexpr int kDeepestJson = 32;

inline constexpr std::int64_t kLargestYaml = 1 << 20;
inline constexpr int kDeepestYaml = 32;
/// After aliases are expanded.
inline constexpr int kMostYamlValues = 100'000;
inline constexpr std::int64_t kMostYamlText = 16 << 20;

inline constexpr int kMostCandidates = 1000;
inline constexpr int kMostMatrixKeys = 32;
inline constexpr int kLongestCandidateName = 100;
/// Linux passes `sh -c` at most 128 KiB.
inline constexpr int kLongestCommand = 100'000;

/// Each throws `Error` for what is past a limit or contradicts itself. The writer and the reader
/// both call them, so that what can be written can be read.
void check_header(const Header& header);
void check_calls(std::span<const Call> calls);
void check_record(const Record& record, std::span<const Call> calls);

}  // namespace ttrace
