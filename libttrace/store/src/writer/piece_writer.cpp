#include "ttrace/piece_writer.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "hdf5_handle.h"
#include "page_reserve.h"
#include "step_tables.h"
#include "tensor_datasets.h"
#include "ttrace/error.h"

namespace ttrace {
namespace {

namespace fs = std::filesystem;
using hdf5::check;
using hdf5::Handle;

[[noreturn]] void fail_with_errno() { throw std::system_error(errno, std::generic_category()); }

}  // namespace

struct PieceWriter::State {
  fs::path path;
  fs::path temporary;
  pid_t owner = ::getpid();
  bool committed = false;
  int descriptor = -1;
  Handle file;
  std::optional<TensorDatasets> tensors;
  std::vector<Record> records;  ///< Until `commit`, their offsets count from their datasets.
  std::map<ValuesKey, TensorDatasets::Place> places;
  TensorDatasets::Place latest;
  PageReserve reserve;

  void create() {
    const auto lock = hdf5::lock();
    try {
      const Handle access = hdf5::file_access();
      check(H5Pset_libver_bounds(access, H5F_LIBVER_V18, H5F_LIBVER_V18));
      check(H5Pset_alignment(access, 0, 64));
      file = Handle(H5Fcreate(temporary.c_str(), H5F_ACC_EXCL, H5P_DEFAULT, access));
      descriptor = ::open(temporary.c_str(), O_RDWR | O_CLOEXEC);
      if (descriptor < 0) fail_with_errno();
      tensors.emplace(file, descriptor);
    } catch (...) {
      drop_handles();
      if (descriptor >= 0) ::close(descriptor);
      throw;
    }
  }

  void drop_handles() {
    tensors.reset();
    file = Handle();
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
    if (offset == 0) state_->latest = state_->tensors->begin(record);
    state_->tensors->append(piece);
  });
}

bool PieceWriter::prepare() noexcept {
  return state_->reserve.grow(state_->descriptor, state_->tensors->end());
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
    state_->tensors->flush();
    for (Record& record : state_->records) {
      record.offset =
          record.bytes() > 0 ? state_->tensors->offset_in_file({record.dataset, record.offset}) : 0;
    }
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
    state_->tensors->close();
    state_->file.close();
    // No other writer can take the name while the temporary file exists. One may have finished
    // just before it was created, though, and a file may have been copied here since.
    if (fs::exists(state_->path)) throw std::runtime_error("another file has taken its name");
    fs::rename(state_->temporary, state_->path);
    state_->committed = true;
  });
}

}  // namespace ttrace
