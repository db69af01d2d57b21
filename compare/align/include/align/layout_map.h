#pragma once

#include "align/batch_layout.h"

namespace ttrace {

/// All that is not declared about where a tensor's shards lie, in both runs.
struct PairLayout {
  InferredLayout reference;
  InferredLayout candidate;
  BatchLayout batch;
};

/// The layouts that have been found so far. Layers and steps repeat, so these are tried first.
struct LayoutMap {
  std::map<std::string, PairLayout> by_kind;       ///< What last fitted each `kind_of` tensor.
  std::map<std::string, PairLayout> by_parameter;  ///< One for all tensors of a parameter.
  std::set<InferredLayout::Factor> activation_splits;
  std::set<std::string> padded_parameters;
  Paddings paddings;  ///< Activations may differ in size as these parameters do.

  /// Records a layout under which a tensor matched.
  void add(const TensorId& id, const PairLayout& layout);
  /// Whether each of the layout's cuts has fitted some activation.
  [[nodiscard]] bool is_familiar(const InferredLayout& layout) const;
  [[nodiscard]] bool differ_by_padding(const Shape& reference, const Shape& candidate) const;
};

}  // namespace ttrace
