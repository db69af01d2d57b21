#include "ttrace/mapping.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <fstream>
#include <map>
#include <mutex>
#include <system_error>

namespace ttrace {
namespace {

constexpr std::int64_t kMaxResidentBytes = std::int64_t{96} << 20;
/// The kernel maps at least this much around each page that is touched.
constexpr std::int64_t kFaultAroundBytes = std::int64_t{64} << 10;
constexpr std::int64_t kCheckInterval = std::int64_t{8} << 20;

/// One for the process, because the limit is on the resident memory of the process.
struct Mappings {
  std::mutex mutex;
  std::map<void*, std::size_t> sizes;
  std::int64_t baseline = 0;  ///< What other files, such as libraries, take.
  std::atomic<std::int64_t> announced = 0;
  std::atomic<std::int64_t> touched = 0;  ///< The same, with each read rounded up to what it maps.
};

Mappings& mappings() {
  static auto* all = new Mappings;  // A Python object may unmap after static destructors have run.
  return *all;
}

/// Negative if the system does not say.
std::int64_t resident_file_bytes() {
  std::int64_t skipped = 0;
  std::int64_t pages = -1;
  std::ifstream("/proc/self/statm") >> skipped >> skipped >> pages;
  return pages * ::sysconf(_SC_PAGESIZE);
}

}  // namespace

Mapping::Mapping(const std::filesystem::path& path, std::size_t size) {
  const int descriptor = ::open(path.c_str(), O_RDONLY | O_CLOEXEC);
  address_ =
      descriptor < 0 ? MAP_FAILED : ::mmap(nullptr, size, PROT_READ, MAP_PRIVATE, descriptor, 0);
  const int error = errno;
  if (descriptor >= 0) ::close(descriptor);
  if (address_ == MAP_FAILED) throw std::system_error(error, std::generic_category(), "cannot map");
  const std::scoped_lock lock(mappings().mutex);
  mappings().sizes[address_] = size;
}

Mapping::~Mapping() {
  const std::scoped_lock lock(mappings().mutex);
  ::munmap(address_, mappings().sizes.extract(address_).mapped());
}

void announce_read(std::int64_t bytes) {
  Mappings& all = mappings();
  all.announced.fetch_add(bytes, std::memory_order_relaxed);
  const auto cost = std::max(bytes, kFaultAroundBytes);
  const auto before = all.touched.fetch_add(cost, std::memory_order_relaxed);
  if ((before % kCheckInterval) + cost < kCheckInterval) return;
  const std::unique_lock lock(all.mutex, std::try_to_lock);
  if (!lock) return;
  if (const auto resident = resident_file_bytes();
      resident >= 0 && resident < all.baseline + kMaxResidentBytes)
    return;
  for (const auto& [address, size] : all.sizes) ::madvise(address, size, MADV_DONTNEED);
  all.baseline = resident_file_bytes();
}

std::int64_t bytes_read() { return mappings().announced.load(); }

}  // namespace ttrace
