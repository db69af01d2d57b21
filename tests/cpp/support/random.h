#pragma once

#include <cstdint>
#include <iterator>

namespace ttrace::test {

/// SplitMix64. Unlike the standard distributions, a seed gives the same case with every compiler.
class Random {
 public:
  explicit Random(std::uint64_t seed) : state_(seed) {}

  std::uint64_t bits() {
    std::uint64_t z = state_ += 0x9e3779b97f4a7c15U;
    z = (z ^ (z >> 30U)) * 0xbf58476d1ce4e5b9U;
    z = (z ^ (z >> 27U)) * 0x94d049bb133111ebU;
    return z ^ (z >> 31U);
  }

  int between(int least, int most) {
    return least + static_cast<int>(bits() % static_cast<std::uint64_t>(most - least + 1));
  }

  /// In [-1, 1).
  double real() { return (static_cast<double>(bits() >> 11U) * 0x1p-52) - 1; }

  template <typename Items>
  auto& pick(Items& items) {
    return items[bits() % std::size(items)];
  }

 private:
  std::uint64_t state_;
};

}  // namespace ttrace::test
