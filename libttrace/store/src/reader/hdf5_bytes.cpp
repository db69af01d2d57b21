#include "hdf5_bytes.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

namespace ttrace::hdf5 {
namespace {

constexpr std::size_t kWindow = 2048;

}  // namespace

std::uint32_t lookup3(std::string_view bytes) {
  std::uint32_t a = 0xdeadbeef + static_cast<std::uint32_t>(bytes.size());
  std::uint32_t b = a;
  std::uint32_t c = a;
  const auto absorb = [&](std::size_t count) {
    std::array<std::uint32_t, 3> words{};
    std::memcpy(words.data(), bytes.data(), count);
    bytes.remove_prefix(count);
    a += words[0];
    b += words[1];
    c += words[2];
  };
  const auto mix = [](std::uint32_t& x, std::uint32_t& y, std::uint32_t z, int bits) {
    x = (x - y) ^ std::rotl(y, bits);
    y += z;
  };
  const auto finish = [](std::uint32_t& x, std::uint32_t y, int bits) {
    x = (x ^ y) - std::rotl(y, bits);
  };
  if (bytes.empty()) return c;
  while (bytes.size() > 12) {
    absorb(12);
    mix(a, c, b, 4);
    mix(b, a, c, 6);
    mix(c, b, a, 8);
    mix(a, c, b, 16);
    mix(b, a, c, 19);
    mix(c, b, a, 4);
  }
  absorb(bytes.size());
  finish(c, b, 14);
  finish(a, c, 11);
  finish(b, a, 25);
  finish(c, b, 16);
  finish(a, c, 4);
  finish(b, a, 14);
  finish(c, b, 24);
  return c;
}

std::size_t field_size(std::uint64_t most) {
  return (static_cast<std::size_t>(std::bit_width(most | 1)) + 7) / 8;
}

std::string_view Cursor::take(std::uint64_t size) {
  if (size > rest_.size()) throw Failure("one of its HDF5 structures ends too soon");
  const auto taken = rest_.substr(0, size);
  rest_.remove_prefix(size);
  return taken;
}

std::uint64_t Cursor::number(std::size_t size) {
  std::uint64_t value = 0;
  if (size > sizeof(value)) throw Failure("it holds a number of more than 64 bits");
  std::memcpy(&value, take(size).data(), size);
  return value;
}

std::string_view Cursor::text() {
  const auto taken = take(rest_.find('\0'));
  take(1);
  return taken;
}

void Cursor::expect(std::size_t size, std::uint64_t value, std::string_view field) {
  if (const auto found = number(size); found != value)
    throw Failure(fmt::format("its HDF5 {} is {}, where ttrace writes {}", field, found, value));
}

std::string Source::peek(std::uint64_t address, std::size_t count) {
  if (!holds(address, 0)) fail_at(address);
  if (count > kWindow) return file_.read(address, count);
  if (address < window_address_ || address + count > window_address_ + window_.size()) {
    window_ = file_.read(address, kWindow);
    window_address_ = address;
  }
  return window_.substr(address - window_address_, count);
}

std::string Source::read(std::uint64_t address, std::uint64_t count) {
  if (!holds(address, count) || count > budget_) fail_at(address);
  budget_ -= count;
  std::string bytes = peek(address, count);
  if (bytes.size() != count) throw Failure("it became shorter while it was read");
  return bytes;
}

std::string Source::read_checked(std::uint64_t address, std::uint64_t count,
                                 std::string_view signature) {
  if (count < signature.size() + kChecksumSize || count > kMaxStructureBytes) fail_at(address);
  std::string bytes = read(address, count);
  Cursor in(bytes);
  const auto covered = in.take(count - kChecksumSize);
  if (!covered.starts_with(signature) || lookup3(covered) != in.number(kChecksumSize))
    fail_at(address);
  bytes.resize(covered.size());
  bytes.erase(0, signature.size());
  return bytes;
}

void fail_at(std::uint64_t address) {
  throw Failure(fmt::format("the HDF5 structure at byte {} is broken", address));
}

}  // namespace ttrace::hdf5
