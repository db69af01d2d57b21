#include "tensor_datasets.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cerrno>
#include <system_error>

namespace ttrace {
namespace {

using hdf5::check;
using hdf5::Handle;

static_assert(std::endian::native == std::endian::little, "traces are mapped, not converted");

/// Creating a dataset takes about as long as writing this many bytes.
constexpr std::int64_t kPackedBelow = std::int64_t{64} << 10;
constexpr std::int64_t kPackBytes = std::int64_t{1} << 20;
/// From this size on, reserving a tensor's blocks at once is quicker than one by one.
constexpr std::int64_t kFallocateFrom = std::int64_t{1} << 20;

Handle small_float(std::size_t bytes, std::size_t exponent_bits) {
  const std::size_t bits = bytes * 8;
  const std::size_t fraction_bits = bits - 1 - exponent_bits;
  Handle type(H5Tcopy(H5T_IEEE_F32LE));
  check(H5Tset_fields(type, bits - 1, fraction_bits, exponent_bits, 0, fraction_bits));
  check(H5Tset_precision(type, bits));
  check(H5Tset_size(type, bytes));
  check(H5Tset_ebias(type, (1U << (exponent_bits - 1)) - 1));
  return type;
}

Handle hdf5_type(DType dtype) {
  switch (dtype) {
    case DType::f64: return Handle(H5Tcopy(H5T_IEEE_F64LE));
    case DType::f32:
    case DType::tf32: return Handle(H5Tcopy(H5T_IEEE_F32LE));
    case DType::f16: return small_float(2, 5);
    case DType::bf16: return small_float(2, 8);
    case DType::e5m2: return small_float(1, 5);
    case DType::i64: return Handle(H5Tcopy(H5T_STD_I64LE));
    case DType::i32: return Handle(H5Tcopy(H5T_STD_I32LE));
    case DType::i16: return Handle(H5Tcopy(H5T_STD_I16LE));
    case DType::i8: return Handle(H5Tcopy(H5T_STD_I8LE));
    // HDF5 would read E4M3's highest numbers as infinity, so they are stored as bytes.
    default: return Handle(H5Tcopy(H5T_STD_U8LE));
  }
}

}  // namespace

TensorDatasets::TensorDatasets(hid_t file, int descriptor)
    : descriptor_(descriptor),
      group_(H5Gcreate2(file, "tensors", H5P_DEFAULT, H5P_DEFAULT, H5P_DEFAULT)),
      creation_(H5Pcreate(H5P_DATASET_CREATE)) {
  check(H5Pset_alloc_time(creation_, H5D_ALLOC_TIME_EARLY));
  check(H5Pset_fill_time(creation_, H5D_FILL_TIME_NEVER));
  check(H5Pset_obj_track_times(creation_, false));
}

TensorDatasets::Location TensorDatasets::begin(const Record& record) {
  const DType dtype = record.sketch ? DType::u8 : record.dtype;
  if (record.bytes() < kPackedBelow || record.sketch) {
    filling_ = &packs_[dtype];
    if (std::ssize(filling_->bytes) >= kPackBytes) flush(dtype, *filling_);
    if (filling_->dataset < 0) filling_->dataset = new_dataset();
    return {filling_->dataset, std::ssize(filling_->bytes)};
  }
  filling_ = nullptr;
  const auto dataset = new_dataset();
  create(dataset, record.dtype, record.flat ? Shape{record.flat->size()} : record.shape);
  // Only a hint: not every file system can, and the write itself reports a full disk.
  if (record.bytes() >= kFallocateFrom)
    std::ignore = ::fallocate(descriptor_, 0, position_, record.bytes());
  return {dataset};
}

void TensorDatasets::append(std::span<const std::byte> piece) {
  if (filling_ == nullptr) return write(piece);
  filling_->bytes.insert(filling_->bytes.end(), piece.begin(), piece.end());
}

void TensorDatasets::flush() {
  for (auto& [dtype, pack] : packs_) flush(dtype, pack);
}

std::int64_t TensorDatasets::offset_in_file(Location location) const {
  return offsets_.at(static_cast<std::size_t>(location.dataset)) + location.offset;
}

std::int64_t TensorDatasets::new_dataset() {
  offsets_.push_back(0);
  return std::ssize(offsets_) - 1;
}

void TensorDatasets::create(std::int64_t dataset, DType dtype, const Shape& shape) {
  const auto lock = hdf5::lock();
  if (!types_.contains(dtype)) types_[dtype] = hdf5_type(dtype);
  const std::vector<hsize_t> dims(shape.begin(), shape.end());
  const Handle space(H5Screate_simple(static_cast<int>(dims.size()), dims.data(), nullptr));
  Handle created(H5Dcreate2(group_, std::to_string(dataset).c_str(), types_[dtype], space,
                            H5P_DEFAULT, creation_, H5P_DEFAULT));
  const bool has_storage = element_count(shape) > 0;
  position_ = has_storage ? check(static_cast<std::int64_t>(H5Dget_offset(created))) : 0;
  offsets_[static_cast<std::size_t>(dataset)] = position_;
  created.close();
}

void TensorDatasets::flush(DType dtype, Pack& pack) {
  if (pack.dataset < 0) return;
  create(pack.dataset, dtype, {static_cast<std::int64_t>(pack.bytes.size() / size_of(dtype))});
  write(pack.bytes);
  pack.dataset = -1;
  pack.bytes.clear();
}

void TensorDatasets::write(std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const auto written = ::pwrite(descriptor_, bytes.data(), bytes.size(), position_);
    if (written < 0 && errno == EINTR) continue;
    if (written < 0) throw std::system_error(errno, std::generic_category());
    bytes = bytes.subspan(static_cast<std::size_t>(written));
    position_ += written;
  }
  end_ = std::max(end_, position_);
}

}  // namespace ttrace
