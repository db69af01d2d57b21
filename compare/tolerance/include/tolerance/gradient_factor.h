#pragma once

#include "pair/correspondence.h"

namespace ttrace {

/// The factors by which a correct candidate's activation gradients may exceed the reference's.
/// Parameters' gradients may carry none, so this choice moves the blame and never the verdict.
class GradientFactors {
 public:
  /// `output_slices` is over how many ranks the candidate spreads the model's output.
  GradientFactors(const Correspondence& runs, int output_slices);

  /// The factor nearest to the one that was seen, or the usual one if none is near.
  [[nodiscard]] double nearest(double seen) const;
  [[nodiscard]] double usual() const { return usual_; }

 private:
  double usual_;
  std::vector<double> factors_;
  bool any_power_of_two_;
  bool any_count_;
};

}  // namespace ttrace
