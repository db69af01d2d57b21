#pragma once

#include <cstdint>
#include <span>
#include <unordered_map>
#include <vector>

namespace ttrace {

/// Finds the rows that may be near a given one, without looking at all. Each of a few tables sorts
/// them by the side that they lie on of some random planes (SimHash).
class RowIndex {
 public:
  /// `values` holds the rows end to end.
  RowIndex(std::span<const float> values, std::size_t width);

  /// The rows that share a bucket with this one, in order. Those that are `taken` are dropped for
  /// good. With few rows, that is all of them.
  [[nodiscard]] std::vector<std::size_t> near(std::span<const float> row,
                                              const std::vector<bool>& taken);

 private:
  [[nodiscard]] std::uint64_t bucket_of(std::span<const float> row, std::size_t table) const;

  std::size_t bits_ = 0;
  std::size_t tables_ = 1;
  std::vector<float> centre_;
  std::vector<float> planes_;
  std::unordered_map<std::uint64_t, std::vector<std::size_t>> buckets_;
};

}  // namespace ttrace
