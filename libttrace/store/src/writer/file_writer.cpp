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
#include "ttrace/store.h"

namespace ttrace {
namespace {

namespace fs = std::filesystem;
using hdf5::check;
using hdf5::Handle;

[[noreturn]] void fail_with_errno() { throw std::system_error(errno, std::generic_category()); }

}  // namespace

struct FileWriter::State {
  fs::path path;
  fs::path temporary;
  pid_t owner = ::getpid();
  bool committed = false;
  int descriptor = -1;
  Handle file;
  std::optional<TensorDatasets> tensors;
  std::vector<Record> records;  ///< Until `commit`, their offsets count from their datasets.
  std::map<ValuesKey, TensorDatasets::Location> locations;
  TensorDatasets::Location latest;
  PageReserve reserve;

  void create() {
    const auto lock = hdf5::lock();
    try {
      const Handle access(H5Pcreate(H5P_FILE_ACCESS));
#if H5_VERSION_GE(1, 10, 7)
      check(H5Pset_file_locking(access, false, true));  // Shared file systems often refuse locks.
#endif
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
  void naming_the_file(Work work) {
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
  state_->naming_the_file([&] { state_->create(); });
}

FileWriter::~FileWriter() {
  // A forked child shares the descriptors, and closing would write stale metadata through them.
  if (state_->owner != ::getpid()) {
    std::ignore = state_.release();
    return;
  }
  // Truncate an uncommitted file twice: so that HDF5 can close on a full disk, and after it has.
  const auto truncate = [&] {
    if (!state_->committed) std::ignore = ::ftruncate(state_->descriptor, 0);
  };
  truncate();
  {
    const auto lock = hdf5::lock();
    state_->drop_handles();
  }
  truncate();
  ::close(state_->descriptor);
}

void FileWriter::add(Record record, const std::byte* values) {
  if (record.missing.empty()) {
    const std::span bytes(values, static_cast<std::size_t>(record.bytes()));
    record.checksum = values_checksum(bytes);
    if (!state_->locations.contains(values_key(record))) write_piece(record, 0, bytes);
  }
  add_to_index(std::move(record));
}

void FileWriter::write_piece(const Record& record, std::int64_t offset,
                             std::span<const std::byte> piece) {
  state_->naming_the_file([&] {
    if (offset == 0) state_->latest = state_->tensors->begin(record);
    state_->tensors->append(piece);
  });
}

bool FileWriter::prepare() noexcept {
  return state_->reserve.grow(state_->descriptor, state_->tensors->end());
}

void FileWriter::add_to_index(Record record) {
  if (record.missing.empty()) {
    const auto location =
        state_->locations.try_emplace(values_key(record), state_->latest).first->second;
    record.dataset = location.dataset;
    record.offset = location.offset;
  }
  state_->records.push_back(std::move(record));
}

/// The file is not synced, which would take longer than all the rest of a step's capture. What a
/// killed process wrote stays written, and what a power cut loses fails the readers' checksums.
void FileWriter::commit(const Header& header, std::span<const Call> calls) {
  state_->naming_the_file([&] {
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
