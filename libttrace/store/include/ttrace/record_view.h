#pragma once

#include <bit>
#include <set>
#include <utility>

#include "ttrace/record.h"

namespace ttrace {

/// A read-only `Record`. A step can have millions, so the fields that repeat are interned in a
/// `RecordPool`.
struct RecordView {
  const TensorId& id;
  const Shape& shape;
  const Layout& layout;
  const Slice& range;  ///< The part of the flattened shard that is stored.
  const std::string& missing;
  const std::optional<double>& scale;
  const std::optional<double>& replaced;
  std::int64_t offset = 0;
  std::uint64_t checksum = 0;
  std::int64_t first_block = 0;  ///< Its first index in `TraceFile::block_hashes`.
  int call_row = -1;
  DType dtype = DType::f32;
  bool flat = false;  ///< Whether `range` is not all of the shard.
  TwinDTypes twin;
  SketchForm sketch;

  [[nodiscard]] Slice stored() const { return range; }
  [[nodiscard]] std::int64_t bytes() const {
    return missing.empty() ? stored_bytes(sketch, dtype, shape, range) : 0;
  }
  /// How many elements are stored as they are: all of its range, or a sketch's samples.
  [[nodiscard]] std::int64_t kept_elements() const {
    return sketch ? sketch.samples : range.size();
  }
  [[nodiscard]] SketchExtent sketch_extent() const { return {sketch, dtype, shape, range}; }
  /// Whether the two keep the same elements, if they are of tensors that are sharded alike.
  [[nodiscard]] bool keeps_same_elements(const RecordView& other) const {
    return shape == other.shape && range == other.range && kept_elements() == other.kept_elements();
  }
  /// The dtype that the job sees. In exact mode, `dtype` is that of the twin.
  [[nodiscard]] DType real_dtype() const { return dtype == DType::f64 ? twin.real : dtype; }
  /// The dtype that the stored values may have been rounded to. For a twin, that takes a leak.
  [[nodiscard]] DType rounded_to() const {
    return dtype == DType::f64 ? finer(twin.real, twin.precision) : dtype;
  }
  [[nodiscard]] Record record() const;
};

/// Interns each id, shape, layout and list of calls for the files of a step. For one
/// thread at a time; what it has handed out may be read from any.
class RecordPool {
 public:
  RecordPool() = default;
  RecordPool(const RecordPool&) = delete;
  RecordPool& operator=(const RecordPool&) = delete;

  [[nodiscard]] RecordView add(const Record& record);
  [[nodiscard]] const std::vector<Call>& add(std::vector<Call> calls);

 private:
  /// Compares bit patterns, because NaN is unordered.
  struct NumberBefore {
    bool operator()(const std::optional<double>& a, const std::optional<double>& b) const {
      return std::pair(a.has_value(), std::bit_cast<std::uint64_t>(a.value_or(0))) <
             std::pair(b.has_value(), std::bit_cast<std::uint64_t>(b.value_or(0)));
    }
  };

  std::set<TensorId> ids_;
  std::set<Shape> shapes_;
  std::set<Layout> layouts_;
  std::set<Slice> ranges_;
  std::set<std::string> reasons_;
  std::set<std::optional<double>, NumberBefore> numbers_;
  std::set<std::vector<Call>> calls_;
};

}  // namespace ttrace
