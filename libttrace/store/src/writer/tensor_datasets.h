#pragma once

#include <map>
#include <span>
#include <vector>

#include "hdf5_handle.h"
#include "ttrace/record.h"

namespace ttrace {

/// The group `tensors` of a file that is being written. HDF5 only allocates each dataset. The
/// values are written through our own descriptor, bypassing the library's buffers and its global
/// lock. Hold that lock to construct, close or destroy this, and not otherwise.
class TensorDatasets {
 public:
  /// Where a tensor's values begin, in bytes from the start of a dataset.
  struct Location {
    std::int64_t dataset = -1;
    std::int64_t offset = 0;
  };

  TensorDatasets(hid_t file, int descriptor);

  /// Makes room for the record's values, which `append` then gets in order.
  Location begin(const Record& record);
  void append(std::span<const std::byte> piece);
  /// Writes what is still in memory. From then on `offset_in_file` knows every location.
  void flush();
  void close() { group_.close(); }

  [[nodiscard]] std::int64_t offset_in_file(Location location) const;
  /// Where the values that have been written end.
  [[nodiscard]] std::int64_t end() const { return end_; }

 private:
  /// Small tensors of one dtype, which wait to become one dataset.
  struct Pack {
    std::int64_t dataset = -1;
    std::vector<std::byte> bytes;
  };

  std::int64_t new_dataset();
  void create(std::int64_t dataset, DType dtype, const Shape& shape);
  void flush(DType dtype, Pack& pack);
  void write(std::span<const std::byte> bytes);

  int descriptor_;
  hdf5::Handle group_;
  hdf5::Handle creation_;
  std::map<DType, hdf5::Handle> types_;
  std::map<DType, Pack> packs_;
  std::vector<std::int64_t> offsets_;  ///< In the file, by the datasets' names, which count from 0.
  Pack* filling_ = nullptr;            ///< Null while values go straight to `position_`.
  std::int64_t position_ = 0;
  std::int64_t end_ = 0;
};

}  // namespace ttrace
