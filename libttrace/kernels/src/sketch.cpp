#include "ttrace/sketch.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "ttrace/difference.h"

namespace ttrace {
namespace {

/// These weights add up to zero and all differ, so that elements that change places show. They are
/// part of the trace format.
constexpr Fold kPattern = {1.30, -0.61, 0.82, -1.16, -0.93, 1.07, 0.70, -1.19};
/// With this added to each, a constant shows about as well as noise does in a row of 1,024.
constexpr double kPatternMean = 1.0 / 32;

/// A row's norm is stored as the number of these steps by which it lies below the tensor's.
constexpr double kStepsPerDoubling = 4;
constexpr int kZeroRow = 255;

Fold fold_at(std::span<const double> values, std::size_t first) {
  Fold fold = {};
  std::ranges::copy(values.subspan(first, std::min(fold.size(), values.size() - first)),
                    fold.begin());
  return fold;
}

std::byte norm_code(double squares, double total) {
  if (!(squares > 0) || !std::isfinite(squares)) return std::byte{kZeroRow};
  const double steps = std::round(kStepsPerDoubling * std::log2(total / squares) / 2);
  return static_cast<std::byte>(std::min<double>(steps, kZeroRow - 1));
}

}  // namespace

Fold shifted(const Fold& fold, std::int64_t columns) {
  const auto by = ((columns % kFoldLength) + kFoldLength) % kFoldLength;
  Fold moved = {};
  std::ranges::rotate_copy(fold, fold.end() - by, moved.begin());
  return moved;
}

double project(const Fold& fold) {
  double sum = 0;
  for (std::size_t i = 0; i < fold.size(); ++i) sum += (kPattern[i] + kPatternMean) * fold[i];
  return sum;
}

Fold add_blocks(std::span<const double> columns, std::span<double> blocks) {
  Fold total = {};
  for (std::size_t block = 0; block < blocks.size(); ++block) {
    const Fold part = fold_at(columns, block * kFoldLength);
    blocks[block] += project(part);
    std::ranges::transform(total, part, total.begin(), std::plus());
  }
  return total;
}

std::vector<std::byte> encode_sketch(const SketchExtent& extent, const ShardSums& sums) {
  std::vector<double> numbers;
  std::vector<double> squares(sums.squares.begin(), sums.squares.end());
  for (std::size_t first = 0; first < sums.folds.size(); first += kFoldLength) {
    const Fold fold = fold_at(sums.folds, first);
    if (extent.form.width == 1) {
      numbers.push_back(project(fold));
    } else {
      numbers.insert(numbers.end(), fold.begin(), fold.end());
    }
    if (!sums.squares.empty()) continue;
    // Without its mean, which a fold magnifies.
    const double mean = std::reduce(fold.begin(), fold.end()) / kFoldLength;
    squares.push_back(std::accumulate(fold.begin(), fold.end(), 0.0, [&](double sum, double value) {
      return sum + ((value - mean) * (value - mean));
    }));
  }
  numbers.resize(numbers.size() + static_cast<std::size_t>(extent.blocks()));
  const Fold fold =
      add_blocks(sums.columns, std::span(numbers).last(static_cast<std::size_t>(extent.blocks())));
  numbers.insert(numbers.end(), fold.begin(), fold.end());
  numbers.push_back(std::reduce(sums.folds.begin(), sums.folds.end()));
  double total = 0;
  for (const double row : squares) total += std::isfinite(row) ? row : 0;
  numbers.push_back(std::sqrt(total));

  std::vector<std::byte> bytes(sums.samples, sums.samples + extent.numbers_offset());
  std::ranges::copy(narrow(numbers, extent.number_dtype), std::back_inserter(bytes));
  for (const double row : squares) bytes.push_back(norm_code(row, total));
  return bytes;
}

Sketch::Sketch(const SketchExtent& extent, const std::byte* bytes)
    : rows(static_cast<std::size_t>(extent.row_numbers())),
      blocks(static_cast<std::size_t>(extent.blocks())) {
  double norm = 0;
  Values next{bytes + extent.numbers_offset(), extent.number_dtype};
  for (const std::span<double> part : {std::span(rows), std::span(blocks), std::span<double>(fold),
                                       std::span(&sum, 1), std::span(&norm, 1)}) {
    widen(next, part);
    next = next.at(std::ssize(part));
  }
  static const auto shares = [] {
    std::array<double, kZeroRow + 1> all = {};
    for (int code = 0; code < kZeroRow; ++code)
      all.at(code) = std::exp2(-2 * code / kStepsPerDoubling);
    return all;
  }();
  for (const std::byte code : std::span(next.data, static_cast<std::size_t>(extent.rows.size())))
    squares.push_back(shares.at(std::to_integer<std::size_t>(code)));
  const double total = std::reduce(squares.begin(), squares.end());
  for (double& row : squares) row *= total > 0 ? norm * norm / total : 0;
}

}  // namespace ttrace
