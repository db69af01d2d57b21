#pragma once

#include "activations/source.h"
#include "weights/weights.h"

namespace ttrace {

/// Proposes where in a port an activation of the reference may be.
class Counterparts {
 public:
  Counterparts(const Weights& weights, const Shapes& shapes,
               const std::vector<Conversion>& conversions);

  /// Its place in the modules that have the same weights, or a part of them.
  [[nodiscard]] std::vector<Source> by_weights(const Tensor& ours) const;
  /// A few tensors of about its size, from inside the nearest module that both runs have.
  [[nodiscard]] std::vector<Source> by_size(const Tensor& ours) const;
  /// Whether the two calls have all of each other's weights.
  [[nodiscard]] bool are_equivalent(const CallNode& ours, const CallNode& theirs) const;

 private:
  using WeightSet = std::set<std::string>;  ///< In the reference's names.

  [[nodiscard]] std::vector<const CallNode*> equivalents(const CallNode& ours) const;
  [[nodiscard]] const Tensor* last_bias_in(const CallNode& theirs) const;
  void add_converted(const Tensor& ours, std::vector<Source>& found) const;

  const Weights& weights_;
  const Shapes& shapes_;
  std::map<std::string, WeightSet> our_sets_;  ///< By module, with all that lies in it.
  std::multimap<WeightSet, std::string> their_modules_;
  /// By the reference's module: the conversions that take rows of its matrix.
  std::map<std::string, std::vector<const Conversion*>> uses_;
  std::multimap<double, const Tensor*> by_rms_;
};

}  // namespace ttrace
