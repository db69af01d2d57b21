#pragma once

#include <vector>

#include "ttrace/dtype.h"

namespace ttrace::test {

/// The value of an FP8, FP16 or BF16 bit pattern, by the format's definition.
[[nodiscard]] double value_of_bits(DType dtype, unsigned bits);

/// The finite numbers of such a format from zero upwards. Each stands at its bit pattern.
[[nodiscard]] const std::vector<double>& magnitudes(DType dtype);

/// Numbers in some format, both as they are stored and as what they are worth.
struct Encoded {
  DType dtype;
  std::vector<std::byte> bytes;
  std::vector<double> numbers;

  [[nodiscard]] Values values() const { return {bytes.data(), dtype}; }
};

/// Each number becomes a neighbour that the format has, or the format's largest.
[[nodiscard]] Encoded encode(DType dtype, const std::vector<double>& numbers);

}  // namespace ttrace::test
