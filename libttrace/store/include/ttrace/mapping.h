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
  std::size_t size_;
};

/// Pages that were read count towards the process's memory for as long as they stay mapped. So
/// whoever reads much announces it in pieces, and this hands all mappings' pages back to the page
/// cache once they amount to some tens of megabytes. Addresses stay valid. Thread-safe.
void expect_reading(std::int64_t bytes);

/// The sum of all that this process has announced.
[[nodiscard]] std::int64_t bytes_read();

}  // namespace ttrace
