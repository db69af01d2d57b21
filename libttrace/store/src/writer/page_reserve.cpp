#include "page_reserve.h"

#include <linux/magic.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstddef>

namespace ttrace {
namespace {

// The optimizer's step brings several times the bytes of the weights, all at once and at the end.
constexpr std::int64_t kLeadFactor = 3;
constexpr std::int64_t kMaxLead = std::int64_t{2} << 30;
constexpr std::int64_t kMinWritten = std::int64_t{16} << 20;
constexpr std::int64_t kReserveStep = std::int64_t{1} << 20;
constexpr std::int64_t kLengthStep = 32 * kReserveStep;

/// Elsewhere a hole may be read over a network, or count against the folder's space.
bool has_cheap_holes(int descriptor) {
  struct statfs system{};
  return ::fstatfs(descriptor, &system) == 0 &&
         (system.f_type == EXT4_SUPER_MAGIC || system.f_type == XFS_SUPER_MAGIC);
}

bool lengthen(int descriptor, std::int64_t least) {
  struct stat status{};
  if (::fstat(descriptor, &status) != 0) return false;
  if (status.st_size >= least) return true;
  // Passing a limit on the size of files would raise a signal.
  rlimit limit{};
  return ::getrlimit(RLIMIT_FSIZE, &limit) == 0 && limit.rlim_cur == RLIM_INFINITY &&
         ::ftruncate(descriptor, least + kLengthStep) == 0;
}

}  // namespace

bool PageReserve::grow(int descriptor, std::int64_t written) noexcept {
  const std::int64_t from = std::max(end_, written);
  if (disabled_ || written < kMinWritten ||
      from - written >= std::min(kLeadFactor * written, kMaxLead)) {
    return false;
  }
  disabled_ = !has_cheap_holes(descriptor) || !lengthen(descriptor, from + kReserveStep);
  if (disabled_) return false;
  end_ = from + kReserveStep;
  std::array<std::byte, kReserveStep / 16> zeros;
  for (std::int64_t at = from; at < end_ && !disabled_; at += std::ssize(zeros))
    disabled_ = ::pread(descriptor, zeros.data(), zeros.size(), at) < 0;
  return !disabled_;
}

}  // namespace ttrace
