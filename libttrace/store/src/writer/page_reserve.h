#pragma once

#include <cstdint>

namespace ttrace {

/// Pre-allocates the page cache that a growing file is about to need. That is half of
/// a write's time, and far more on a virtual machine whose memory is backed only when touched.
/// It lengthens the file by a hole, and reads that: no block of the disk is used.
class PageReserve {
 public:
  /// Does about a millisecond of the work for a file of `written` bytes. False if there is none.
  bool grow(int descriptor, std::int64_t written) noexcept;
  [[nodiscard]] bool has_lengthened() const { return end_ > 0; }

 private:
  std::int64_t end_ = 0;
  bool disabled_ = false;
};

}  // namespace ttrace
