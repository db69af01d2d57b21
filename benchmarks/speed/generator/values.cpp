#include "values.h"

#include <bit>

namespace ttrace::bench {

std::uint64_t mix(std::uint64_t seed, std::uint64_t index) {
  std::uint64_t bits = seed + ((index + 1) * 0x9E3779B97F4A7C15U);
  for (int round = 0; round < 2; ++round) bits = (bits ^ (bits >> 32)) * 0xD6E8FEB86659FD93U;
  return bits ^ (bits >> 32);
}

void RandomMatrix::append(std::int64_t row, Slice columns, std::vector<std::uint16_t>& out) const {
  const auto first = static_cast<std::uint32_t>(mix(seed, row) + columns.begin);
  const auto count = static_cast<std::uint32_t>(columns.size());
  out.resize(out.size() + count);
  std::uint16_t* values = out.data() + out.size() - count;
  const float value_step = size / 2048;
  const float noise_step = noise / 512;
  for (std::uint32_t i = 0; i < count; ++i) {
    std::uint32_t bits = first + i;
    bits = (bits ^ (bits >> 16)) * 0x7FEB352DU;
    bits = (bits ^ (bits >> 15)) * 0x846CA68BU;
    bits ^= bits >> 16;
    // Two 11-bit fields add up to a bell of sorts, and the other 10 bits are the noise.
    const auto bell = static_cast<std::int32_t>((bits & 2047) + ((bits >> 11) & 2047));
    const auto off = static_cast<std::int32_t>(bits >> 22);
    const float value = (static_cast<float>(bell) - 2046.7F) * value_step *
                        (1 + ((static_cast<float>(off) - 511.5F) * noise_step));
    values[i] = static_cast<std::uint16_t>((std::bit_cast<std::uint32_t>(value) + 0x8000) >> 16);
  }
}

}  // namespace ttrace::bench
