#include <fcntl.h>
#include <fmt/format.h>
#include <unistd.h>

#include <bit>
#include <cerrno>
#include <system_error>
#include <tuple>

#include "hdf5_handle.h"
#include "table.h"
#include "ttrace/error.h"
#include "ttrace/store.h"

namespace ttrace {
namespace {

namespace fs = std::filesystem;
using hdf5::check;
using hdf5::Handle;

static_assert(std::endian::native == std::endian::little, "traces are mapped, not converted");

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

void sync(const fs::path& path) {
  const int descriptor = ::open(path.c_str(), O_RDONLY | O_CLOEXEC);
  // Some file systems cannot sync a folder.
  const bool failed = descriptor < 0 || (::fsync(descriptor) != 0 && errno != EINVAL);
  const int error = errno;
  if (descriptor >= 0) ::close(descriptor);
  if (failed) throw std::system_error(error, std::generic_category(), "cannot sync");
}

void write_header(hid_t file, const Header& header) {
  auto facts = header.facts;
  facts["run_id"] = header.run_id;
  hdf5::TableWriter(facts.size())
      .column("key", facts, [](const auto& fact) { return fact.first; })
      .column("value", facts, [](const auto& fact) { return fact.second; })
      .write(file, "facts");
  hdf5::TableWriter(header.axes.size())
      .column("axis", header.axes, [](const Coordinate& at) { return at.axis; })
      .column("index", header.axes, [](const Coordinate& at) { return at.index; })
      .column("size", header.axes, [](const Coordinate& at) { return at.size; })
      .write(file, "axes");
  hdf5::write_attribute(file, "ttrace_format", kTraceFormat);
  hdf5::write_attribute(file, "step", static_cast<std::uint64_t>(header.step));
  hdf5::write_attribute(file, "rank", static_cast<std::uint64_t>(header.rank));
  hdf5::write_attribute(file, "world_size", static_cast<std::uint64_t>(header.world_size));
}

void write_calls(hid_t file, std::span<const Call> calls) {
  hdf5::TableWriter(calls.size())
      .column("module", calls, [](const Call& c) { return c.module; })
      .column("type", calls, [](const Call& c) { return c.type; })
      .column("call", calls, [](const Call& c) { return c.index; })
      .column("microbatch", calls, [](const Call& c) { return c.microbatch; })
      .column("chunk", calls, [](const Call& c) { return c.chunk; })
      .column("parent", calls, [](const Call& c) { return c.parent; })
      .column("recomputed", calls, [](const Call& c) { return c.recomputed; })
      .column("entered", calls, [](const Call& c) { return c.entered; })
      .column("left", calls, [](const Call& c) { return c.left; })
      .write(file, "calls");
}

std::string text_of(std::optional<double> number) {
  return number ? fmt::format("{}", *number) : "";
}

void write_index(hid_t file, std::span<const Record> records) {
  hdf5::TableWriter(records.size())
      .column("module", records, [](const Record& r) { return r.id.module; })
      .column("role", records, [](const Record& r) { return to_string(r.id.role); })
      .column("path", records, [](const Record& r) { return r.id.path; })
      .column("call_row", records, [](const Record& r) { return r.call_row; })
      .column("dtype", records, [](const Record& r) { return to_string(r.dtype); })
      .column("shape", records, [](const Record& r) { return to_string(r.shape); })
      .column("layout", records, [](const Record& r) { return to_string(r.layout); })
      .column("begin", records, [](const Record& r) { return r.stored().begin; })
      .column("end", records, [](const Record& r) { return r.stored().end; })
      .column("missing", records, [](const Record& r) { return r.missing; })
      .column("scale", records, [](const Record& r) { return text_of(r.scale); })
      .column("replaced", records, [](const Record& r) { return text_of(r.replaced); })
      .column("dataset", records, [](const Record& r) { return r.dataset; })
      .column("offset", records, [](const Record& r) { return r.offset; })
      .column("xxh3", records, [](const Record& r) { return r.checksum; })
      .write(file, "index");
}

}  // namespace

struct FileWriter::State {
  struct Stored {
    std::int64_t dataset = 0;
    std::int64_t offset = 0;
  };

  fs::path path;
  fs::path temporary;
  pid_t owner = ::getpid();
  Handle file;
  Handle tensors;
  std::map<DType, Handle> types;
  std::vector<Record> records;
  std::map<std::tuple<std::uint64_t, DType, Shape>, Stored> stored;

  Stored write(const Shape& shape, DType dtype, const std::byte* values) {
    if (!types.contains(dtype)) types[dtype] = hdf5_type(dtype);
    const std::vector<hsize_t> dims(shape.begin(), shape.end());
    const Handle space(H5Screate_simple(static_cast<int>(dims.size()), dims.data(), nullptr));
    Stored place{.dataset = std::ssize(stored)};
    Handle dataset(H5Dcreate2(tensors, std::to_string(place.dataset).c_str(), types[dtype], space,
                              H5P_DEFAULT, H5P_DEFAULT, H5P_DEFAULT));
    if (element_count(shape) > 0) {
      check(H5Dwrite(dataset, types[dtype], H5S_ALL, H5S_ALL, H5P_DEFAULT, values));
      place.offset = check(static_cast<std::int64_t>(H5Dget_offset(dataset)));
    }
    dataset.close();
    return place;
  }

  template <typename Work>
  void guarded(Work work) {
    try {
      const auto lock = hdf5::lock();
      work();
    } catch (const std::runtime_error& failure) {
      throw Error(fmt::format("cannot write {}", path.string()), {failure.what()},
                  "check that the folder is writable and has space, or trace to another one");
    }
  }
};

FileWriter::FileWriter(const fs::path& path) : state_(std::make_unique<State>()) {
  state_->path = path;
  state_->temporary = path.string() + ".part";
  for (const fs::path& taken : {path, state_->temporary}) {
    if (std::error_code ignored; !fs::exists(taken, ignored)) continue;
    throw Error(fmt::format("{} already holds a trace", path.parent_path().string()),
                {fmt::format("{} is from an earlier run, or from another job that is running",
                             taken.filename().string())},
                "trace to a new folder, or remove this one");
  }
  state_->guarded([&] {
    const Handle access = hdf5::file_access();
    check(H5Pset_libver_bounds(access, H5F_LIBVER_V18, H5F_LIBVER_V18));
    check(H5Pset_alignment(access, 0, 64));
    state_->file = Handle(H5Fcreate(state_->temporary.c_str(), H5F_ACC_EXCL, H5P_DEFAULT, access));
    state_->tensors =
        Handle(H5Gcreate2(state_->file, "tensors", H5P_DEFAULT, H5P_DEFAULT, H5P_DEFAULT));
  });
}

FileWriter::~FileWriter() {
  // A forked child shares the descriptor, and closing would write stale metadata through it.
  if (state_->owner != ::getpid()) {
    std::ignore = state_.release();
    return;
  }
  const auto lock = hdf5::lock();
  state_.reset();
}

void FileWriter::add(Record record, const std::byte* values) {
  if (record.missing.empty()) {
    record.checksum = values_checksum({values, static_cast<std::size_t>(record.bytes())});
    const Shape shape = record.flat ? Shape{record.flat->size()} : record.shape;
    const std::tuple key{record.checksum, record.dtype, shape};
    if (!state_->stored.contains(key)) {
      state_->guarded(
          [&] { state_->stored.emplace(key, state_->write(shape, record.dtype, values)); });
    }
    record.dataset = state_->stored[key].dataset;
    record.offset = state_->stored[key].offset;
  }
  state_->records.push_back(std::move(record));
}

void FileWriter::commit(const Header& header, std::span<const Call> calls) {
  state_->guarded([&] {
    write_header(state_->file, header);
    write_calls(state_->file, calls);
    write_index(state_->file, state_->records);
    state_->tensors.close();
    state_->file.close();
    sync(state_->temporary);
    // No other writer can take the name while the temporary file exists. One may have finished
    // just before it was created, though, and a file may have been copied here since.
    if (fs::exists(state_->path)) throw std::runtime_error("another file has taken its name");
    fs::rename(state_->temporary, state_->path);
    sync(fs::absolute(state_->path).parent_path());
  });
}

}  // namespace ttrace
