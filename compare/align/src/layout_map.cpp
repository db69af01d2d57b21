#include "align/layout_map.h"

#include <algorithm>

#include "ttrace/calibration.h"

namespace ttrace {

void LayoutMap::add(const TensorId& id, const PairLayout& layout) {
  if (layout.candidate.source != LayoutSource::declared) return;
  by_kind[kind_of(to_string(id))] = layout;
  const auto& factors = layout.candidate.factors;
  if (is_activation(id.role)) activation_splits.insert(factors.begin(), factors.end());
}

bool LayoutMap::is_familiar(const InferredLayout& layout) const {
  return std::ranges::all_of(layout.factors, [&](const InferredLayout::Factor& factor) {
    return !factor.split.cuts() || activation_splits.contains(factor);
  });
}

bool LayoutMap::differ_by_padding(const Shape& reference, const Shape& candidate) const {
  for (std::size_t dim = 0; dim < std::min(reference.size(), candidate.size()); ++dim) {
    if (paddings.contains({reference[dim], candidate[dim]})) return true;
  }
  return false;
}

}  // namespace ttrace
