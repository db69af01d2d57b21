#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <charconv>

#include "ttrace/error.h"
#include "ttrace/layout.h"
#include "ttrace/limits.h"

namespace ttrace {
namespace {

constexpr std::array<std::string_view, 5> kKinds = {"replicated", "slice", "zigzag", "sum", "mean"};

/// Takes tokens off the front of a layout's text, skipping blanks.
class Scanner {
 public:
  explicit Scanner(std::string_view text) : text_(text), rest_(text) {}

  bool done() {
    rest_.remove_prefix(std::min(rest_.find_first_not_of(' '), rest_.size()));
    return rest_.empty();
  }

  bool accept(std::string_view token) {
    if (done() || !rest_.starts_with(token)) return false;
    rest_.remove_prefix(token.size());
    return true;
  }

  void expect(std::string_view token) {
    if (!accept(token)) fail(fmt::format("'{}'", token));
  }

  std::string until(char delimiter) {
    const auto name = rest_.substr(0, rest_.find(delimiter));
    rest_.remove_prefix(name.size());
    return std::string(name);
  }

  int number(int least) {
    int value = 0;
    if (done()) fail("a number");
    const auto* begin = std::to_address(rest_.begin());
    const auto [end, error] = std::from_chars(begin, begin + rest_.size(), value);
    if (error != std::errc{} || value < least) fail(fmt::format("a number of {} or more", least));
    rest_.remove_prefix(static_cast<std::size_t>(end - begin));
    return value;
  }

  Split split() {
    const auto* kind = std::ranges::find_if(kKinds, [&](auto name) { return accept(name); });
    if (kind == kKinds.end()) fail("a kind of split");
    Split split{.kind = static_cast<Split::Kind>(kind - kKinds.begin())};
    if (!split.cuts()) return split;
    expect("(");
    split.dim = number(-64);
    if (split.kind == Split::Kind::sliced && accept(",")) {
      split.sections.push_back(number(1));
      while (accept(":")) {
        if (split.sections.size() == kMaxSections)
          fail(fmt::format("at most {} parts", kMaxSections));
        split.sections.push_back(number(1));
      }
    }
    expect(")");
    return split;
  }

  [[noreturn]] void fail(std::string_view expected) const {
    throw Error(
        fmt::format("cannot read the layout '{}'", text_.substr(0, 200)),
        {fmt::format("expected {} at column {}", expected, text_.size() - rest_.size() + 1)},
        "write replicated, slice(DIM), slice(DIM, 1:1), zigzag(DIM), sum or mean");
  }

 private:
  std::string_view text_;
  std::string_view rest_;
};

}  // namespace

std::string to_string(const Shape& shape) { return fmt::format("[{}]", fmt::join(shape, ", ")); }

std::string to_string(const Split& split) {
  const auto kind = kKinds.at(static_cast<std::size_t>(split.kind));
  if (!split.cuts()) return std::string(kind);
  if (split.sections.empty()) return fmt::format("{}({})", kind, split.dim);
  return fmt::format("{}({},{})", kind, split.dim, fmt::join(split.sections, ":"));
}

std::string to_string(const Layout& layout) {
  std::string text;
  for (const auto& [at, split] : layout) {
    text += fmt::format("{}{}[{}/{}]={}", text.empty() ? "" : " ", at.axis, at.index, at.size,
                        to_string(split));
  }
  return text;
}

Split parse_split(std::string_view text) {
  Scanner scanner(text);
  Split split = scanner.split();
  if (!scanner.done()) scanner.fail("the end");
  return split;
}

Layout parse_layout(std::string_view text) {
  Layout layout;
  for (Scanner scanner(text); !scanner.done();) {
    if (layout.size() == kMaxAxes) scanner.fail(fmt::format("at most {} axes", kMaxAxes));
    Coordinate at{.axis = scanner.until('[')};
    scanner.expect("[");
    at.index = scanner.number(0);
    scanner.expect("/");
    at.size = scanner.number(1);
    if (at.size <= at.index) scanner.fail("a size above the index");
    scanner.expect("]");
    scanner.expect("=");
    layout.push_back({std::move(at), scanner.split()});
  }
  return layout;
}

}  // namespace ttrace
