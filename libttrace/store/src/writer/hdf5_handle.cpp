#include "hdf5_handle.h"

#include <string>

namespace ttrace::hdf5 {

std::unique_lock<std::mutex> lock() {
  static std::mutex mutex;
  std::unique_lock guard(mutex);
  // With HDF5's exit handler, a forked data-loader worker's exit would roll a finished file back.
  static const bool kSetUp = [] {
    H5dont_atexit();
    return H5open() >= 0;
  }();
  if (!kSetUp) throw Failure("the HDF5 library did not start");
  H5Eset_auto2(H5E_DEFAULT, nullptr, nullptr);  // This setting is per thread.
  return guard;
}

void fail() {
  std::string reason;
  const auto keep_innermost = [](unsigned depth, const H5E_error2_t* error, void* out) -> herr_t {
    if (depth == 0 && error->desc != nullptr) *static_cast<std::string*>(out) = error->desc;
    return 0;
  };
  H5Ewalk2(H5E_DEFAULT, H5E_WALK_UPWARD, keep_innermost, &reason);
  H5Eclear2(H5E_DEFAULT);
  // A failed system call comes with a dump of its arguments, of which one part is of use.
  const std::string marker = "error message = '";
  if (const auto found = reason.find(marker); found != std::string::npos) {
    const auto begin = found + marker.size();
    reason = reason.substr(begin, reason.find('\'', begin) - begin);
  }
  throw Failure("HDF5: " + reason);
}

}  // namespace ttrace::hdf5
