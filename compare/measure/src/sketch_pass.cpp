#include "sketch_pass.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace ttrace {
namespace {

constexpr std::int64_t kProbedRows = 4;
/// Round-off makes the blocks differ about as much as their fold. That has eight numbers, and by
/// chance comes out this much smaller in a few of a billion tensors.
constexpr double kMovedColumns = 16;

/// A few rows from the start, the middle and the end of a whole, or all of it.
std::vector<Slice> windows_of(const Shape& shape, std::int64_t row_length, bool probe) {
  const auto count = element_count(shape);
  const auto size = kProbedRows * row_length;
  if (!probe || count <= 4 * size) return {{0, count}};
  const auto middle = count / row_length / 2 * row_length;
  return {{0, size}, {middle, middle + size}, {count - size, count}};
}

/// A fold magnifies its row's mean. This scales that back to its share of the row's norm.
Fold balanced(std::span<const double> numbers, std::int64_t row_length) {
  Fold fold = {};
  std::ranges::copy(numbers, fold.begin());
  const double mean = std::reduce(fold.begin(), fold.end()) / kFoldLength;
  if (numbers.size() == 1 || !std::isfinite(mean)) return fold;
  const double kept = std::sqrt(kFoldLength / static_cast<double>(row_length));
  for (double& value : fold) value -= (1 - kept) * mean;
  return fold;
}

Sums compare_row(const RowSketches& ours, const RowSketches& theirs, std::size_t row,
                 std::int64_t row_length) {
  const Fold reference = balanced(ours.numbers(row), row_length);
  const Fold candidate = balanced(theirs.numbers(row), row_length);
  Sums sums = difference(reference, candidate);
  const double round_off = ours.round_off(row) + theirs.round_off(row);
  if (sums.dd <= round_off * round_off) sums.dd = sums.dr = 0;
  return sums;
}

/// Rows cannot show blocks of columns that have changed places, as those of two shards. The sums of
/// the columns do: their blocks then differ, and their fold does not.
double error_of_moved_columns(const RowSketches& ours, const RowSketches& theirs, double norm) {
  const auto reference = ours.columns();
  const auto candidate = theirs.columns();
  if (!reference || !candidate) return 0;
  const Sums blocks = difference(reference->blocks, candidate->blocks);
  const Sums fold = difference(reference->fold, candidate->fold);
  const double size = std::max(std::sqrt(blocks.rr), norm);
  const double noise = std::sqrt(fold.dd) + (epsilon(DType::f32) * (size + std::sqrt(fold.rr)));
  const bool moved = std::sqrt(blocks.dd) > kMovedColumns * noise && size > 0 &&
                     blocks.non_finite + fold.non_finite == 0;
  return moved ? std::sqrt(blocks.dd) / size : 0;
}

}  // namespace

ReplicaDifference compare_sketches(const Alignment& alignment,
                                   std::span<const ShardOverlap> overlaps, CommonSketch form,
                                   const MeasureOptions& options) {
  RowSketches ours(alignment.reference, form);
  RowSketches theirs(alignment.reference, form);
  std::int64_t count = 0;
  std::vector<std::int64_t> lengths(ours.rows());  // 0 for a row that nothing lines up with.
  std::vector<std::vector<std::size_t>> rows_of(overlaps.size());
  for (std::size_t i = 0; i < overlaps.size(); ++i) {
    const ShardOverlap& overlap = overlaps[i];
    const Shape& shape = alignment.reference[overlap.part].shape;
    const auto length = form.row_length(shape);
    const auto add = [&](const ElementRun& run) {
      ours.add(*overlap.reference, 1, overlap.part, run.whole, run.reference, run.size);
      theirs.add(*overlap.candidate, options.scale, overlap.part, run.whole, run.candidate,
                 run.size);
      count += run.size;
      const auto last = ours.row_of(overlap.part, run.whole + run.size - 1);
      for (auto row = ours.row_of(overlap.part, run.whole); row <= last; ++row) {
        if (rows_of[i].empty() || rows_of[i].back() != row) rows_of[i].push_back(row);
        lengths[row] = length;
      }
    };
    for (const Slice window : windows_of(shape, length, options.probe))
      overlap.elements.visit(window, add);
  }

  std::vector<Sums> rows(ours.rows());
  std::vector<double> squares(ours.rows());
  double their_squares = 0;
  for (std::size_t row = 0; row < rows.size(); ++row) {
    if (lengths[row] == 0) continue;
    rows[row] = compare_row(ours, theirs, row, lengths[row]);
    squares[row] = std::isfinite(ours.squares(row)) ? ours.squares(row) : 0;
    their_squares += theirs.squares(row);
  }
  const double floor =
      std::max(options.floor, options.element_floor * std::sqrt(static_cast<double>(count)));
  Statistics s = summarize_sketches(rows, squares, form.width, count, options.probe ? 0 : floor);
  if (!ours.lines_up() || !theirs.lines_up()) {
    s.misaligned = true;
    s.error = INFINITY;
    s.angle = 1;
    return {s};
  }
  s.misaligned = ours.has_cut_rows() || theirs.has_cut_rows();
  if (options.probe || overlaps.empty()) return {s};

  // A weight that is only in another order has exactly the reference's norm.
  if (overlaps.front().candidate->terms.front().shard.record->id.role == Role::weight &&
      s.reference_norm > 0) {
    s.candidate_norm =
        s.reference_norm * std::sqrt(their_squares / std::reduce(squares.begin(), squares.end()));
  }
  const double norm = std::max(s.reference_norm, floor);
  if (const double moved = s.misaligned ? 0 : error_of_moved_columns(ours, theirs, norm);
      moved > s.error) {
    s.error = s.residual = s.other_rows_error = moved;
    s.angle = std::min(moved, 1.0);
    s.difference_norm = moved * norm;
    s.differing_rows = s.bad_rows = s.rows;
    s.clean_rows = 0;
  }
  std::map<int, Sums> by_rank;
  for (std::size_t i = 0; i < overlaps.size(); ++i) {
    Sums total;
    for (const std::size_t row : rows_of[i])
      total += {rows[row].dd, 0, squares[row], rows[row].non_finite};
    for (const Shard& holder : overlaps[i].candidate->holders) by_rank[holder.rank] += total;
  }
  return {s, {by_rank.begin(), by_rank.end()}};
}

}  // namespace ttrace
