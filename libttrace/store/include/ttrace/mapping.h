#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>

namespace ttrace {

/// A file's bytes, mapped read-only. It keeps no descriptor open.
class Mapping {
 public:
  /// Throws `std::system_error`.
  Mapping(const std::filesystem::path& path, std::size_t size);
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping();

  [[nodiscard]] const std::byte* data() const { return static_cast<const std::byte*>(address_); }

 private:
  void* address_ = nullptr;
};

/// Call this before each read of mapped bytes. Mapped pages count towards the process's resident
/// memory, so once they pass 96 MiB this drops those of all mappings with `MADV_DONTNEED`.
/// Addresses stay valid. Thread-safe.
void announce_read(std::int64_t bytes);

/// The total that this process has passed to `announce_read`.
[[nodiscard]] std::int64_t bytes_read();

}  // namespace ttrace
