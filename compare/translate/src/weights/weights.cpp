#include "weights/weights.h"

#include <algorithm>

#include "graph/possible_layouts.h"

namespace ttrace {

Weights::Weights(const RunGraph& reference_run, const RunGraph& candidate_run, const Rules& rules)
    : reference(reference_run), candidate(candidate_run), shapes(weight_shapes(reference)) {
  const auto counts = [&](const Tensor* tensor) {
    return tensor->id.role == Role::weight && is_readable(*tensor) && !rules.ignores(tensor->id);
  };
  std::ranges::copy_if(reference.tensors(), std::back_inserter(ours), [&](const Tensor* tensor) {
    return counts(tensor) && shapes.contains(parameter_name(tensor->id));
  });
  std::ranges::copy_if(candidate.tensors(), std::back_inserter(theirs), counts);
}

const Tensor* Weights::find(const std::vector<const Tensor*>& weights, const std::string& name) {
  const auto found = std::ranges::find_if(weights, [&](const Tensor* weight) {
    return name.starts_with(weight->id.module) && parameter_name(weight->id) == name;
  });
  return found == weights.end() ? nullptr : *found;
}

std::vector<Assembly> possible_wholes(const Tensor& tensor) {
  std::vector<Assembly> found;
  const int ranks = count_positions(free_positions(tensor.shards));
  for (const InferredLayout& layout : coarse_layouts(ranks, tensor.shard_shape().size())) {
    if (auto whole = assemble(tensor.shards, layout)) found.push_back(std::move(*whole));
  }
  std::ranges::stable_sort(found, {}, [](const Assembly& whole) {
    return std::pair(whole.replica_count(), whole.tiles.size());
  });
  return found;
}

Taken::Taken(const std::vector<Conversion>& conversions) {
  for (const Conversion& conversion : conversions) {
    theirs.insert(conversion.name);
    for (const Conversion::Part& part : conversion.parts) ours.insert(part.name);
  }
}

}  // namespace ttrace
