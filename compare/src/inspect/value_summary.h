#pragma once

#include "graph/run_graph.h"
#include "ttrace/inventory.h"

namespace ttrace {

/// Fills in the figures of each shard, and those of the whole if the declared layout gives one.
void summarize_values(const RunGraph& graph, const Tensor& tensor, Inventory::Item& item);

}  // namespace ttrace
