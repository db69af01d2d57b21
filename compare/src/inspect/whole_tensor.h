#pragma once

#include "pair/alignment.h"
#include "ttrace/reader.h"

namespace ttrace {

/// Copies one replica of the candidate's side together, in the shape of the reference's assembly
/// `part`. What the candidate lacks, such as padding, is zero. The result is in `dtype` if all its
/// values are stored so, and otherwise wide enough for a sum.
[[nodiscard]] WholeTensor build_whole(const Alignment& alignment, std::size_t part,
                                      std::size_t replica, DType dtype);

}  // namespace ttrace
