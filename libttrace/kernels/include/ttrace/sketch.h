#pragma once

#include <array>
#include <span>
#include <vector>

#include "ttrace/sketch_form.h"

// Makes sketches and reads them. Thread-safe.
namespace ttrace {

using Fold = std::array<double, kFoldLength>;

struct FoldOptions {
  double weight = 1;
  bool has_masks = false;  ///< See `may_hold_masks`.
};

struct FoldedRun {
  Fold fold = {};
  double squares = 0;
};

/// Folds `columns.size()` values as the start of a row, and adds each to its column.
[[nodiscard]] FoldedRun fold_values(Values values, FoldOptions options, std::span<double> columns);

/// The fold of the same values if they begin this many columns further on.
[[nodiscard]] Fold shifted(const Fold& fold, std::int64_t columns);

/// One number for a fold. For random values, its square is on average the sum of theirs.
[[nodiscard]] double project(const Fold& fold);

/// Adds the projection of each block of `kFoldLength` columns to `blocks`, and returns their fold.
Fold add_blocks(std::span<const double> columns, std::span<double> blocks);

/// The sums from which a sketch is made.
struct ShardSums {
  const std::byte* samples = nullptr;
  std::span<const double> folds;  ///< Row by row.
  std::span<const double> columns;
  /// Of each row. If they are not known, as for a difference, the sketch's own stand in for them.
  std::span<const double> squares;
};

[[nodiscard]] std::vector<std::byte> encode_sketch(const SketchExtent& extent,
                                                   const ShardSums& sums);

/// A stored sketch, without its samples.
struct Sketch {
  Sketch(const SketchExtent& extent, const std::byte* bytes);

  std::vector<double> rows;     ///< `SketchForm::width` numbers for each.
  std::vector<double> squares;  ///< Of each row, within a fifth. Their sum is exact.
  std::vector<double> blocks;   ///< Of the sums of the columns; see `row_sign`.
  Fold fold = {};               ///< Of the same sums.
  double sum = 0;               ///< Of all elements.
};

}  // namespace ttrace
