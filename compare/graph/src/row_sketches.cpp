#include "graph/row_sketches.h"

#include <algorithm>
#include <cmath>

namespace ttrace {

void CommonSketch::add(std::span<const Assembly> assemblies) {
  for (const Assembly& assembly : assemblies) {
    for (const Tile& tile : assembly.tiles) {
      for (const ShardSum& replica : tile.replicas) {
        for (const Term& term : replica.terms) {
          const SketchForm form = term.shard.record->sketch;
          if (!form) continue;
          row_dims = std::max<std::size_t>(row_dims, form.row_dims);
          width = std::min<int>(width, form.width);
        }
      }
    }
  }
}

std::int64_t CommonSketch::row_length(const Shape& shape) const {
  const auto dims = static_cast<std::ptrdiff_t>(std::min(row_dims, shape.size()));
  return std::max<std::int64_t>(element_count({shape.end() - dims, shape.end()}), 1);
}

RowSketches::Source::Source(const Shard& shard, double factor)
    : sketch(shard.sketch()),
      extent(shard.record->sketch_extent()),
      range(shard.record->range),
      weight(factor),
      role(shard.record->id.role),
      uses(sketch.squares.size()),
      blocks(sketch.blocks.size(), -1),
      unplaced_blocks(std::ssize(blocks)) {}

std::int64_t RowSketches::Source::stored_in(std::int64_t row) const {
  return std::min((row + 1) * extent.row_length, range.end) -
         std::max(row * extent.row_length, range.begin);
}

RowSketches::RowSketches(std::span<const Assembly> wholes, CommonSketch form)
    : width_(static_cast<std::size_t>(form.width)) {
  for (const Assembly& whole : wholes) {
    const auto length = lengths_.emplace_back(form.row_length(whole.shape));
    first_rows_.push_back(first_rows_.back() +
                          static_cast<std::size_t>(element_count(whole.shape) / length));
    whole_columns_.resize(std::max(whole_columns_.size(), static_cast<std::size_t>(length)));
  }
  numbers_.resize(first_rows_.back() * width_);
  squares_.resize(first_rows_.back());
  round_off_.resize(first_rows_.back());
}

void RowSketches::add(const ShardSum& sum, double scale, std::size_t part, std::int64_t index,
                      std::int64_t local, std::int64_t size) {
  for (const Term& term : sum.terms) {
    const double weight = term.weight * scale;
    Source* source = term.shard.record->sketch
                         ? &sources_.try_emplace(&term, term.shard, weight).first->second
                         : nullptr;
    // Piece by piece, each within one row here and one of the sketch.
    for (std::int64_t done = 0, count = 0; done < size; done += count) {
      const auto column = (index + done) % lengths_[part];
      const auto at = local + done;
      const Place place{row_of(part, index + done), column,
                        row_sign(term.shard.record->id.role, (index + done) / lengths_[part])};
      count = std::min(size - done, lengths_[part] - column);
      if (source != nullptr) {
        count = std::min(count, source->extent.row_length - (at % source->extent.row_length));
        add_sketched(*source, place, {at, at + count});
      } else {
        add_whole(term.shard, weight, place, {at, at + count});
      }
    }
  }
}

void RowSketches::add(const Assembly& whole, std::size_t part) {
  const Box box = common_box(whole.shape, whole.shape);
  for (const Tile& tile : whole.tiles) {
    const TileIntersection elements(whole_tile(whole.shape), tile, whole.shape, box);
    elements.visit(elements.hull(), [&](const ElementRun& run) {
      add(tile.replicas.front(), 1, part, run.whole, run.candidate, run.size);
    });
  }
}

void RowSketches::add_fold(std::size_t row, const Fold& fold) {
  if (width_ == 1) {
    numbers_[row] += project(fold);
    return;
  }
  for (std::size_t i = 0; i < width_; ++i) numbers_[(row * width_) + i] += fold.at(i);
}

void RowSketches::add_whole(const Shard& shard, double weight, Place place, Slice local) {
  const auto [row, column, sign] = place;
  announce_read(local.size() * static_cast<std::int64_t>(size_of(shard.record->dtype)));
  FoldedRun run =
      fold_values(shard.at(local.begin), {sign * weight, may_hold_masks(shard.record->id.role)},
                  std::span(whole_columns_).subspan(column, local.size()));
  for (double& sum : run.fold) sum_ += sum *= sign;
  add_fold(row, shifted(run.fold, column));
  squares_[row] += run.squares;
}

void RowSketches::add_sketched(Source& source, Place place, Slice local) {
  const auto [row, column, sign] = place;
  const SketchExtent& extent = source.extent;
  const auto own_column = local.begin % extent.row_length;
  const auto shift = (((column - own_column) % kFoldLength) + kFoldLength) % kFoldLength;
  const double relative_sign = sign * row_sign(source.role, local.begin / extent.row_length);
  if (source.sign == 0) {
    source.sign = relative_sign;
    sum_ += source.weight * source.sketch.sum;
  }
  blocks_line_up_ = blocks_line_up_ && shift == 0 && source.sign == relative_sign;
  for (auto block = own_column / kFoldLength;
       source.unplaced_blocks > 0 && block * kFoldLength < own_column + local.size(); ++block) {
    if (source.blocks[block] >= 0 || shift != 0) continue;
    source.blocks[block] = block + ((column - own_column) / kFoldLength);
    --source.unplaced_blocks;
  }

  const auto own = static_cast<std::size_t>((local.begin / extent.row_length) - extent.rows.begin);
  Source::Use& use = source.uses[own];
  const bool is_new = use.count == 0;
  if (is_new) use = {row, shift};
  use.count += local.size();
  if (use.row != row || use.shift != shift || (shift != 0 && extent.form.width == 1))
    rows_line_up_ = false;
  if (!is_new) return;

  Fold values = {};
  double size = 0;
  for (std::size_t i = 0; i < extent.form.width; ++i) {
    values.at(i) = source.weight * source.sketch.rows[(own * extent.form.width) + i];
    size += std::abs(values.at(i));
  }
  if (extent.form.width == 1) {
    numbers_[row] += values.front();
  } else {
    add_fold(row, shifted(values, shift));
  }
  const double squares = source.weight * source.weight * source.sketch.squares[own];
  squares_[row] += squares;
  // Its numbers are rounded once, after a long sum in double precision.
  round_off_[row] +=
      (epsilon(extent.number_dtype) * size) +
      (16 * epsilon(DType::f64) * std::sqrt(squares * static_cast<double>(extent.row_length)));
}

bool RowSketches::has_cut_rows() const {
  for (const auto& [term, source] : sources_) {
    auto row = source.extent.rows.begin;
    for (const Source::Use& use : source.uses) {
      if (use.count > 0 && use.count != source.stored_in(row)) return true;
      ++row;
    }
  }
  return false;
}

std::optional<RowSketches::Columns> RowSketches::columns() const {
  if (!blocks_line_up_) return std::nullopt;
  Columns columns{std::vector<double>((whole_columns_.size() + kFoldLength - 1) / kFoldLength)};
  columns.fold = add_blocks(whole_columns_, columns.blocks);
  for (const auto& [term, source] : sources_) {
    // Rows that are shorter than those here have their blocks in several places.
    if (std::ranges::count(source.uses, 0, &Source::Use::count) > 0 ||
        (source.uses.size() > 1 && source.uses[0].row == source.uses[1].row))
      return std::nullopt;
    const double weight = source.sign * source.weight;
    for (std::size_t block = 0; block < source.blocks.size(); ++block) {
      if (source.blocks[block] >= 0)
        columns.blocks.at(source.blocks[block]) += weight * source.sketch.blocks[block];
    }
    for (std::size_t i = 0; i < columns.fold.size(); ++i)
      columns.fold.at(i) += weight * source.sketch.fold.at(i);
  }
  return columns;
}

}  // namespace ttrace
