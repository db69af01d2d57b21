#pragma once

#include "graph/run_graph.h"

namespace ttrace {

/// The settings under which a run updated a parameter, each with the ranks that used it.
[[nodiscard]] inline std::map<std::string, std::vector<int>> settings_by_ranks(const RunGraph& run,
                                                                               const TensorId& id) {
  std::map<std::string, std::vector<int>> found;
  if (const Tensor* update = run.find(id, Role::update)) {
    for (const Shard& shard : update->shards)
      found[settings_text(shard.file->header(), shard.record->id)].push_back(shard.rank);
  }
  found.erase("");
  return found;
}

/// Those of one of the ranks. Empty if none is on record.
[[nodiscard]] inline OptimizerSettings settings_of(const RunGraph& run, const TensorId& id) {
  const auto all = settings_by_ranks(run, id);
  return OptimizerSettings(all.empty() ? "" : all.begin()->first);
}

}  // namespace ttrace
