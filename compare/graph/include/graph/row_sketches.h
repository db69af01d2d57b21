#pragma once

#include "graph/overlap.h"

namespace ttrace {

/// The longest rows and the fewest numbers that any shard of a tensor was sketched with. Every
/// other shard's sketch can be turned into that, and so can a shard that is whole.
struct CommonSketch {
  std::size_t row_dims = 0;
  int width = kFoldLength;

  void add(std::span<const Assembly> assemblies);
  /// False if all shards are whole.
  explicit operator bool() const { return row_dims > 0; }
  [[nodiscard]] std::int64_t row_length(const Shape& shape) const;
};

/// The sketch that some whole tensors would have, put together from the pieces of their shards.
class RowSketches {
 public:
  /// The sums of all rows' columns, as `Sketch` has them.
  struct Columns {
    std::vector<double> blocks;
    Fold fold = {};
  };

  /// Only the shapes of `wholes` count.
  RowSketches(std::span<const Assembly> wholes, CommonSketch form);

  /// Adds `size` elements of the shards, times `scale`, from their index `local` on. They lie in
  /// the whole `part` from `index` on. In the live check, this is a collective.
  void add(const ShardSum& sum, double scale, std::size_t part, std::int64_t index,
           std::int64_t local, std::int64_t size);
  /// Adds the first replica of all of a whole.
  void add(const Assembly& whole, std::size_t part);

  [[nodiscard]] std::size_t rows() const { return squares_.size(); }
  [[nodiscard]] std::size_t row_of(std::size_t part, std::int64_t index) const {
    return first_rows_[part] + static_cast<std::size_t>(index / lengths_[part]);
  }
  [[nodiscard]] std::span<const double> numbers(std::size_t row) const {
    return std::span(numbers_).subspan(row * width_, width_);
  }
  /// The sum of the squares of a row's elements. For a sum of shards, that of all their elements.
  [[nodiscard]] double squares(std::size_t row) const { return squares_[row]; }
  /// How far off the sketch's own round-off may have left a row's numbers.
  [[nodiscard]] double round_off(std::size_t row) const { return round_off_[row]; }
  /// Of all elements that were added, and all others of a sketched shard.
  [[nodiscard]] double sum() const { return sum_; }

  /// Whether each row of a sketched shard has gone into one row here, at columns that its sketch
  /// can be moved to. If not, the numbers mean nothing.
  [[nodiscard]] bool lines_up() const { return rows_line_up_; }
  /// Whether a part of such a row was left out. It still counts in full, which is right only if
  /// that part is zero, as masked padding is.
  [[nodiscard]] bool has_cut_rows() const;
  /// Nothing if some rows of a sketched shard were left out, or its blocks are not those here.
  [[nodiscard]] std::optional<Columns> columns() const;

 private:
  /// One sketched term of a sum, and where its rows and blocks have gone.
  struct Source {
    struct Use {
      std::size_t row = 0;
      std::int64_t shift = 0;
      std::int64_t count = 0;
    };

    Source(const Shard& shard, double factor);
    [[nodiscard]] std::int64_t stored_in(std::int64_t row) const;

    Sketch sketch;
    SketchExtent extent;
    Slice range;
    double weight;
    Role role;
    double sign = 0;  ///< Turns its rows' signs into those here. 0 until a row has been added.
    std::vector<Use> uses;
    std::vector<std::int64_t> blocks;  ///< -1 if it is not known yet.
    std::int64_t unplaced_blocks;
  };

  /// Where a piece begins here.
  struct Place {
    std::size_t row;
    std::int64_t column;
    double sign;
  };

  void add_fold(std::size_t row, const Fold& fold);
  void add_whole(const Shard& shard, double weight, Place place, Slice local);
  void add_sketched(Source& source, Place place, Slice local);

  std::size_t width_;
  std::vector<std::int64_t> lengths_;
  std::vector<std::size_t> first_rows_ = {0};
  std::vector<double> numbers_;
  std::vector<double> squares_;
  std::vector<double> round_off_;
  std::vector<double> whole_columns_;  ///< The sums of the shards that are whole.
  std::map<const Term*, Source> sources_;
  double sum_ = 0;
  bool rows_line_up_ = true;
  bool blocks_line_up_ = true;
};

}  // namespace ttrace
