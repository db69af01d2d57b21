#pragma once

#include <array>
#include <optional>
#include <string>

#include "ttrace/dtype.h"

namespace ttrace {

/// A place where a run in exact mode computes with rounded values, and not with their twins.
struct Leak {
  enum class Kind : std::uint8_t {
    kernel,   ///< Code outside the dispatcher wrote to a tensor.
    op,       ///< An op has no float64 kernel.
    bytes,    ///< An op read a tensor's bytes as another dtype.
    numbers,  ///< A tensor was built from Python's floats.
    numpy,
    pickle,
  };

  Kind kind = Kind::kernel;
  DType precision = DType::f32;  ///< What is left.
  std::string op;                ///< The first that met the rounded values. Empty if none did.
  std::string line;              ///< As "file:line". Empty if it is not known.

  friend auto operator<=>(const Leak&, const Leak&) = default;
};

/// The public names, in the order of the enumerators.
inline constexpr std::array kLeakNames = {"kernel", "op", "bytes", "numbers", "numpy", "pickle"};

inline std::string_view to_string(Leak::Kind kind) { return kLeakNames.at(static_cast<int>(kind)); }

/// A leak as the value of a fact, and back.
[[nodiscard]] std::string to_fact(const Leak& leak);
[[nodiscard]] std::optional<Leak> parse_leak(const std::string& fact);

}  // namespace ttrace
