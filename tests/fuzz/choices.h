#pragma once

#include <cstdint>
#include <iterator>
#include <string>
#include <string_view>

namespace ttrace::fuzz {

/// Turns an input's bytes into decisions. Past its end, each is the first of its options.
class Choices {
 public:
  explicit Choices(std::string_view bytes) : rest_(bytes) {}

  [[nodiscard]] bool done() const { return rest_.empty(); }

  std::uint64_t bits(int bytes) {
    std::uint64_t value = 0;
    for (const char byte : take(bytes)) value = (value << 8) | static_cast<unsigned char>(byte);
    return value;
  }

  std::size_t below(std::size_t count) {
    return count == 0 ? 0 : bits(count > 256 ? 2 : 1) % count;
  }

  template <typename Items>
  auto& pick(Items& items) {
    return items[below(std::size(items))];
  }

  /// Mostly a small number or one near the old, and sometimes one at an edge.
  std::int64_t number(std::int64_t old) {
    switch (below(5)) {
      case 0: return static_cast<std::int64_t>(below(9)) - 1;
      case 1: return static_cast<std::int64_t>(static_cast<std::uint64_t>(old) + below(5) - 2);
      case 2: return static_cast<std::int64_t>(static_cast<std::uint64_t>(old) << below(3)) / 2;
      case 3: {
        const auto power = std::uint64_t{1} << below(64);
        return static_cast<std::int64_t>(power - below(2));
      }
      default: return static_cast<std::int64_t>(bits(8));
    }
  }

  std::string_view take(std::size_t count) {
    const auto taken = rest_.substr(0, count);
    rest_.remove_prefix(taken.size());
    return taken;
  }

 private:
  std::string_view rest_;
};

}  // namespace ttrace::fuzz
