#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>

#include "ttrace/input_file.h"

namespace ttrace::hdf5 {

/// A failed call or a file that breaks the format. Callers add the file's name and the advice.
struct Failure : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// A dataset that is whole, but was rewritten in a form that cannot be memory-mapped or checked.
struct Rewritten : Failure {
  using Failure::Failure;
};

/// HDF5's null address.
inline constexpr std::uint64_t kNoAddress = UINT64_MAX;
inline constexpr std::size_t kChecksumSize = 4;
/// The largest structure in a file of ours has a few thousand bytes.
inline constexpr std::uint64_t kMaxStructureBytes = 1 << 20;

/// Jenkins's lookup3 hash, the checksum of HDF5's own structures.
[[nodiscard]] std::uint32_t lookup3(std::string_view bytes);

/// The bytes that HDF5 gives to a field whose values go up to `most`.
[[nodiscard]] std::size_t field_size(std::uint64_t most);

/// Takes little-endian fields off the front of bytes that it does not own.
class Cursor {
 public:
  explicit Cursor(std::string_view bytes) : rest_(bytes) {}

  [[nodiscard]] std::size_t left() const { return rest_.size(); }
  std::string_view take(std::uint64_t size);
  /// Of up to 8 bytes.
  std::uint64_t number(std::size_t size);
  /// Up to a zero byte, which is taken too.
  std::string_view text();
  /// Takes a field that can have only one value in a file of ours.
  void expect(std::size_t size, std::uint64_t value, std::string_view field);

 private:
  std::string_view rest_;
};

/// Reads a file's HDF5 structures. They never overlap, so it refuses to read more bytes in all than
/// the file has, which ends any cycle of pointers in a damaged file.
class Source {
 public:
  explicit Source(const InputFile& file) : file_(file), budget_(size()) {}

  [[nodiscard]] std::uint64_t size() const { return static_cast<std::uint64_t>(file_.size()); }
  [[nodiscard]] bool holds(std::uint64_t address, std::uint64_t count) const {
    return address <= size() && count <= size() - address;
  }

  /// Up to `count` bytes, by which to tell a structure's size.
  [[nodiscard]] std::string peek(std::uint64_t address, std::size_t count);
  [[nodiscard]] std::string read(std::uint64_t address, std::uint64_t count);
  /// What lies between a structure's signature and its checksum, once both have been checked.
  /// `count` includes them.
  [[nodiscard]] std::string read_checked(std::uint64_t address, std::uint64_t count,
                                         std::string_view signature);

 private:
  const InputFile& file_;
  std::uint64_t budget_;
  std::uint64_t window_address_ = 0;
  std::string window_;  ///< Neighbouring structures come with one system call.
};

[[noreturn]] void fail_at(std::uint64_t address);

}  // namespace ttrace::hdf5
