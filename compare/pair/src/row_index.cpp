#include "row_index.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace ttrace {
namespace {

/// Up to this many rows, looking at all is as quick.
constexpr std::size_t kFewToIndex = 256;
constexpr std::size_t kRowsInBucket = 4;
/// Round-off of 1% takes a row across one of 16 planes in one table of 20.
constexpr std::size_t kTables = 8;

}  // namespace

RowIndex::RowIndex(std::span<const float> values, std::size_t width) : centre_(width) {
  const std::size_t count = width == 0 ? 0 : values.size() / width;
  if (count > kFewToIndex) {
    bits_ = std::bit_width(count / kRowsInBucket);
    tables_ = kTables;
  }
  for (std::size_t i = 0; i < values.size(); ++i)
    centre_[i % width] += std::isfinite(values[i]) ? values[i] / static_cast<float>(count) : 0;
  std::uint64_t state = 0;
  for (std::size_t i = 0; i < tables_ * bits_ * width; ++i) {
    state = (state * 6364136223846793005U) + 1442695040888963407U;  // Knuth's generator.
    planes_.push_back(static_cast<float>(static_cast<std::int64_t>(state)) * 0x1p-63F);
  }
  for (std::size_t row = 0; row < count; ++row) {
    for (std::size_t table = 0; table < tables_; ++table)
      buckets_[bucket_of(values.subspan(row * width, width), table)].push_back(row);
  }
}

std::uint64_t RowIndex::bucket_of(std::span<const float> row, std::size_t table) const {
  std::uint64_t bucket = table;
  for (std::size_t bit = 0; bit < bits_; ++bit) {
    const auto plane = std::span(planes_).subspan(((table * bits_) + bit) * row.size(), row.size());
    float side = 0;
    for (std::size_t i = 0; i < row.size(); ++i) side += plane[i] * (row[i] - centre_[i]);
    bucket = (2 * bucket) + (side > 0 ? 1 : 0);
  }
  return bucket;
}

std::vector<std::size_t> RowIndex::near(std::span<const float> row,
                                        const std::vector<bool>& taken) {
  std::vector<std::size_t> found;
  for (std::size_t table = 0; table < tables_; ++table) {
    auto& bucket = buckets_[bucket_of(row, table)];
    std::erase_if(bucket, [&](std::size_t other) { return taken[other]; });
    const auto middle = found.insert(found.end(), bucket.begin(), bucket.end());
    std::inplace_merge(found.begin(), middle, found.end());
    found.erase(std::ranges::unique(found).begin(), found.end());
  }
  return found;
}

}  // namespace ttrace
