#pragma once

#include "measure.h"
#include "ttrace/reader.h"

namespace ttrace {

/// Reads ranges of a flattened whole, from each slot's first version.
class WholeReader {
 public:
  explicit WholeReader(Assembly assembly);

  [[nodiscard]] const Shape& shape() const { return assembly_.shape; }
  /// The values last until the next call.
  [[nodiscard]] std::span<const double> read(Slice range);

 private:
  Assembly assembly_;
  std::vector<Walk> walks_;  ///< By slot.
  Slice loaded_;
  std::vector<double> values_;
};

/// Builds the candidate's side of an alignment in the shape of the reference's assembly `part`,
/// from version `copy` of each slot. What the candidate lacks, such as padding, is zero.
/// The result is in `dtype` if all its values are stored so, and otherwise wide enough for a sum.
[[nodiscard]] WholeTensor build_whole(const Alignment& alignment, std::size_t part,
                                      std::size_t copy, DType dtype);

}  // namespace ttrace
