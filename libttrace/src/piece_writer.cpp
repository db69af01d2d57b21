#include "ttrace/piece_writer.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <unistd.h>

#include <bit>
#include <cerrno>
#include <system_error>

#include "hdf5_handle.h"
#include "page_reserve.h"
#include "step_tables.h"
#include "ttrace/error.h"

namespace ttrace {
namespace {

namespace fs = std::filesystem;
using hdf5::check;
using hdf5::Handle;

static_assert(std::endian::native == std::endian::little, "traces are mapped, not converted");

/// From this size on, reserving a tensor's blocks at once is quicker than one by one.
constexpr std::int64_t kReservedFrom = std::int64_t{1} << 20;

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

[[noreturn]] void fail_with_errno() { throw std::system_error(errno, std::generic_category()); }

void write_at(int descriptor, std::int64_t offset, std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const auto written = ::pwrite(descriptor, bytes.data(), bytes.size(), offset);
    if (written < 0 && errno == EINTR) continue;
    if (written < 0) fail_with_errno();
    bytes = bytes.subspan(static_cast<std::size_t>(written));
    offset += written;
  }
}

}  // namespace

/// HDF5 only finds each tensor its place. The values go there through a descriptor of our own,
/// past the library's buffers and its global lock.
struct PieceWriter::State {
  struct Place {
    std::int64_t dataset = -1;
    std::int64_t offset = 0;
  };

  fs::path path;
  fs::path temporary;
  pid_t owner = ::getpid();
  bool committed = false;
  int descriptor = -1;
  Handle file;
  Handle tensors;
  Handle creation;
  std::map<DType, Handle> types;
  std::vector<Record> records;
  std::map<ValuesKey, Place> places;
  Place latest;
  std::int64_t written = 0;
  PageReserve reserve;

  void create() {
    const auto lock = hdf5::lock();
    try {
      const Handle access = hdf5::file_access();
      check(H5Pset_libver_bounds(access, H5F_LIBVER_V18, H5F_LIBVER_V18));
      check(H5Pset_alignment(access, 0, 64));
      file = Handle(H5Fcreate(temporary.c_str(), H5F_ACC_EXCL, H5P_DEFAULT, access));
      tensors = Handle(H5Gcreate2(file, "tensors", H5P_DEFAULT, H5P_DEFAULT, H5P_DEFAULT));
      creation = Handle(H5Pcreate(H5P_DATASET_CREATE));
      check(H5Pset_alloc_time(creation, H5D_ALLOC_TIME_EARLY));
      check(H5Pset_fill_time(creation, H5D_FILL_TIME_NEVER));
      check(H5Pset_obj_track_times(creation, false));
      descriptor = ::open(temporary.c_str(), O_RDWR | O_CLOEXEC);
      if (descriptor < 0) fail_with_errno();
    } catch (...) {
      drop_handles();
      throw;
    }
  }

  void drop_handles() {
    types.clear();
    for (Handle* handle : {&creation, &tensors, &file}) *handle = Handle();
  }

  void add_dataset(const Record& record) {
    const auto lock = hdf5::lock();
    if (!types.contains(record.dtype)) types[record.dtype] = hdf5_type(record.dtype);
    const Shape shape = record.flat ? Shape{record.flat->size()} : record.shape;
    const std::vector<hsize_t> dims(shape.begin(), shape.end());
    const Handle space(H5Screate_simple(static_cast<int>(dims.size()), dims.data(), nullptr));
    latest = {.dataset = latest.dataset + 1};
    Handle dataset(H5Dcreate2(tensors, std::to_string(latest.dataset).c_str(), types[record.dtype],
                              space, H5P_DEFAULT, creation, H5P_DEFAULT));
    if (record.bytes() > 0)
      latest.offset = check(static_cast<std::int64_t>(H5Dget_offset(dataset)));
    dataset.close();
  }

  template <typename Work>
  void guarded(Work work) {
    try {
      work();
    } catch (const Error& error) {
      throw Error(fmt::format("cannot write {}", path.string()), {error.problem().summary},
                  error.problem().help);
    } catch (const std::runtime_error& failure) {
      throw Error(fmt::format("cannot write {}", path.string()), {failure.what()},
                  "check that the folder is writable and has space, or trace to another one");
    }
  }
};

PieceWriter::PieceWriter(const fs::path& path) : state_(std::make_unique<State>()) {
  state_->path = path;
  state_->temporary = path.string() + ".part";
  for (const fs::path& taken : {path, state_->temporary}) {
    if (std::error_code ignored; !fs::exists(taken, ignored)) continue;
    throw Error(fmt::format("{} already holds a trace", path.parent_path().string()),
                {fmt::format("{} is from an earlier run, or from another job that is running",
                             taken.filename().string())},
                "trace to a new folder, or remove this one");
  }
  state_->guarded([&] { state_->create(); });
}

PieceWriter::~PieceWriter() {
  // A forked child shares the descriptors, and closing would write stale metadata through them.
  if (state_->owner != ::getpid()) {
    std::ignore = state_.release();
    return;
  }
  // Before HDF5 closes, so that it has room to do so on a full disk, and again for what it wrote.
  const auto empty = [&] {
    if (!state_->committed) std::ignore = ::ftruncate(state_->descriptor, 0);
  };
  empty();
  {
    const auto lock = hdf5::lock();
    state_->drop_handles();
  }
  empty();
  ::close(state_->descriptor);
}

bool PieceWriter::has_values(const Record& record) const {
  return state_->places.contains(values_key(record));
}

void PieceWriter::write(const Record& record, std::int64_t offset,
                        std::span<const std::byte> piece) {
  state_->guarded([&] {
    if (offset == 0) state_->add_dataset(record);
    // Only a hint: not every file system can, and the write itself reports a full disk.
    if (offset == 0 && record.bytes() >= kReservedFrom)
      std::ignore = ::fallocate(state_->descriptor, 0, state_->latest.offset, record.bytes());
    write_at(state_->descriptor, state_->latest.offset + offset, piece);
  });
  state_->written = std::max(state_->written, state_->latest.offset + offset + std::ssize(piece));
}

bool PieceWriter::prepare() noexcept {
  return state_->reserve.grow(state_->descriptor, state_->written);
}

void PieceWriter::list(Record record) {
  if (record.missing.empty()) {
    const auto place = state_->places.try_emplace(values_key(record), state_->latest).first->second;
    record.dataset = place.dataset;
    record.offset = place.offset;
  }
  state_->records.push_back(std::move(record));
}

/// The file is not synced, which would take longer than all the rest of a step's capture. What a
/// killed process wrote stays written, and what a power cut loses fails the readers' checksums.
void PieceWriter::commit(const Header& header, std::span<const Call> calls) {
  state_->guarded([&] {
    // A network file system reports failed writes when a descriptor, or a copy of it, is closed.
    const int copy = ::fcntl(state_->descriptor, F_DUPFD_CLOEXEC, 0);
    if (copy < 0 || ::close(copy) != 0) fail_with_errno();
    const auto lock = hdf5::lock();
    if (state_->reserve.has_lengthened()) {
      hsize_t size = 0;
      check(H5Fget_filesize(state_->file, &size));
      if (::ftruncate(state_->descriptor, static_cast<off_t>(size)) != 0) fail_with_errno();
    }
    write_step_tables(state_->file, header, calls, state_->records);
    state_->tensors.close();
    state_->file.close();
    // No other writer can take the name while the temporary file exists. One may have finished
    // just before it was created, though, and a file may have been copied here since.
    if (fs::exists(state_->path)) throw std::runtime_error("another file has taken its name");
    fs::rename(state_->temporary, state_->path);
    state_->committed = true;
  });
}

}  // namespace ttrace
