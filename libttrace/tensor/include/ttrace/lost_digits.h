#pragma once

#include <optional>
#include <string>

#include "ttrace/dtype.h"

namespace ttrace {

/// An op whose result in the job's own dtypes is further from its float64 result than one rounding.
struct LostDigits {
  double error = 0;          ///< Relative. For an addition, that of the running sum that it ends.
  DType dtype = DType::f32;  ///< The coarsest of its operands and its result.
  std::string op;
  std::string module;
  std::string line;  ///< "file:line". Empty in the backward pass.
};

/// As a step's file stores it.
[[nodiscard]] std::string to_fact(const LostDigits& lost);
[[nodiscard]] std::optional<LostDigits> parse_lost_digits(const std::string& fact);

}  // namespace ttrace
