#pragma once

#include <map>
#include <span>
#include <vector>

#include "ttrace/trace_file.h"

namespace ttrace {

/// Where each rank's chunks stand in the pipeline.
struct Pipeline {
  int stages = 1;
  std::map<std::pair<int, int>, int> stage_of;  ///< By rank and chunk; stages count from 0.
  std::vector<int> stage_rank_of;               ///< By rank.
};

/// Takes the stages that a framework declares. Otherwise, ranks whose first module with weights
/// differs are in different stages, unless they share a module and neither feeds the other. Stages
/// follow each other in the order of chunks and ranks.
[[nodiscard]] Pipeline find_pipeline(std::span<const TraceFile> files);

/// For each row of a file's calls, the row of its first pass: its own, unless it is a
/// recomputation. -1 for a recomputation of something that never ran.
[[nodiscard]] std::vector<int> first_passes(const TraceFile& file);

}  // namespace ttrace
