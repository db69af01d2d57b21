#pragma once

#include <hdf5.h>

#include <mutex>
#include <utility>

#include "reader/hdf5_bytes.h"

namespace ttrace::hdf5 {

/// Initializes libhdf5 and takes its global lock. Hold it around every call into the library.
[[nodiscard]] std::unique_lock<std::mutex> lock();

/// Throws `Failure` with the library's own reason.
[[noreturn]] void fail();

template <typename Status>
Status check(Status status) {
  if (status < 0) fail();
  return status;
}

/// Owns an `hid_t` of any kind.
class Handle {
 public:
  Handle() = default;
  explicit Handle(hid_t id) : id_(check(id)) {}
  Handle(Handle&& other) noexcept : id_(std::exchange(other.id_, H5I_INVALID_HID)) {}
  Handle& operator=(Handle&& other) noexcept {
    std::swap(id_, other.id_);
    return *this;
  }
  ~Handle() {
    // The library leaks the errors that a thread leaves behind when it ends.
    if (id_ >= 0 && H5Idec_ref(id_) < 0) H5Eclear2(H5E_DEFAULT);
  }

  /// Closing writes to the file, so a writer must learn whether it worked.
  void close() { check(H5Idec_ref(std::exchange(id_, H5I_INVALID_HID))); }
  operator hid_t() const { return id_; }  // NOLINT(*-explicit-*): passed straight to the C API

 private:
  hid_t id_ = H5I_INVALID_HID;
};

}  // namespace ttrace::hdf5
