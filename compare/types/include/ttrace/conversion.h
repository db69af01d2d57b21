#pragma once

#include <optional>
#include <string>
#include <vector>

#include "ttrace/layout.h"

namespace ttrace {

/// How one weight of a port is made of the reference's: by joining rows. The rows of a vector are
/// its elements, and those of a stack of matrices are each matrix's in turn.
struct Conversion {
  struct Part {
    std::string name;         ///< Of the reference's weight.
    bool transposed = false;  ///< Its columns serve as rows.
    std::optional<Slice> rows;
    /// RoPE's two orders. A positive head size interleaves the halves of each head, and a negative
    /// one undoes that.
    std::int64_t interleave = 0;

    friend auto operator<=>(const Part&, const Part&) = default;
  };

  std::string name;  ///< Of the candidate's weight.
  std::vector<Part> parts;
  /// Each part is cut into so many groups. Then come all first groups, all second ones, and so on.
  std::int64_t groups = 1;
  std::int64_t stack = 0;   ///< If positive, the rows make a stack of so many matrices.
  bool transposed = false;  ///< They are its columns.

  /// Whether it has one weight of the reference as it is.
  [[nodiscard]] bool is_rename() const {
    return parts.size() == 1 && parts[0] == Part{parts[0].name} && stack == 0 && !transposed;
  }
  friend auto operator<=>(const Conversion&, const Conversion&) = default;
};

/// What it is made of, as in "cat(gate.weight, up.weight).T".
[[nodiscard]] std::string to_string(const Conversion& conversion);

}  // namespace ttrace
