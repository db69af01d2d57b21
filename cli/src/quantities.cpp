#include "quantities.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <climits>
#include <cmath>
#include <map>
#include <optional>

#include "ttrace/yaml_file.h"

namespace ttrace {
namespace {

/// Reads a text from left to right. Spaces between its parts mean nothing.
class Scanner {
 public:
  explicit Scanner(const std::string& text) : text_(lower_case(text)) { skip_spaces(); }

  /// NaN if none stands here, which then fails any test of its range.
  double number() {
    double value = NAN;
    const auto [end, error] =
        std::from_chars(text_.data() + at_, text_.data() + text_.size(), value);
    at_ = static_cast<std::size_t>(end - text_.data());
    skip_spaces();
    return error == std::errc{} && std::isfinite(value) && value >= 0 ? value : NAN;
  }

  std::string word() {
    std::string letters =
        text_.substr(at_, text_.find_first_not_of("abcdefghijklmnopqrstuvwxyz", at_) - at_);
    take(letters);
    return letters;
  }

  bool take(std::string_view expected) {
    if (text_.compare(at_, expected.size(), expected) != 0) return false;
    at_ += expected.size();
    skip_spaces();
    return true;
  }

  [[nodiscard]] bool done() const { return at_ == text_.size(); }

 private:
  void skip_spaces() { at_ = std::min(text_.find_first_not_of(" \t\n", at_), text_.size()); }

  std::string text_;
  std::size_t at_ = 0;
};

bool is_one_of(const std::string& text, std::initializer_list<std::string_view> words) {
  Scanner scanner(text);
  return std::ranges::count(words, scanner.word()) > 0 && scanner.done();
}

bool means_no_limit(const std::string& text) {
  return is_one_of(text, {"none", "off", "never", "unlimited"});
}

double unit_seconds(std::string unit) {
  static const std::map<std::string, double> kUnits = {
      {"ms", 1e-3},   {"s", 1},    {"sec", 1},   {"second", 1},  {"m", 60},    {"min", 60},
      {"minute", 60}, {"h", 3600}, {"hr", 3600}, {"hour", 3600}, {"d", 86400}, {"day", 86400}};
  if (unit.size() > 2 && unit.ends_with('s')) unit.pop_back();
  return kUnits.contains(unit) ? kUnits.at(unit) : NAN;
}

double read_seconds(Scanner scanner) {
  const double first = scanner.number();
  if (scanner.take(":")) {  // Only with all three parts: "1:30" could be hours or minutes.
    const double minutes = scanner.number();
    const double seconds = scanner.take(":") ? scanner.number() : NAN;
    return scanner.done() ? (first * 3600) + (minutes * 60) + seconds : NAN;
  }
  double total = first * unit_seconds(scanner.word());
  while (!scanner.done() && !std::isnan(total)) {
    const double amount = scanner.number();
    total += amount * unit_seconds(scanner.word());
  }
  return total;
}

}  // namespace

double parse_rate(const std::string& text) {
  Scanner scanner(text);
  double rate = scanner.number();
  if (scanner.take("%")) rate /= 100;
  if (!scanner.done() || !(rate > 0 && rate < 1)) {
    throw Error(fmt::format("'{}' is not a false-alarm rate", text), {},
                "give a share between 0 and 1, such as 0.001, 1e-3 or 0.1%");
  }
  return rate;
}

Duration parse_duration(const std::string& text) {
  if (means_no_limit(text)) return kNoLimit;
  const double seconds = read_seconds(Scanner(text));
  if (!(seconds > 0 && seconds < 1e9)) {
    throw Error(fmt::format("'{}' is not a time limit", text), {},
                "give its unit, as in 90s, 10m or 1h30m, or write none");
  }
  return Duration(seconds);
}

Steps parse_step_range(const std::string& text) {
  const Steps steps = parse_steps(text);
  if (text.find(':') != std::string::npos) return steps;
  const std::string first =
      steps.begin == 0 ? "" : fmt::format("0:{0} for the first {0}, or ", steps.begin);
  throw Error(fmt::format("'{}' is not a range of steps", text), {},
              fmt::format("write {0}{1}:{2} for step {1} alone", first, steps.begin, steps.end));
}

int parse_job_count(const std::string& text) {
  if (means_no_limit(text)) return INT_MAX;
  Scanner scanner(text);
  const double count = scanner.number();
  // "1.000" is a thousand in much of the world.
  if (!scanner.done() || !(count >= 1 && count <= INT_MAX) || count != std::floor(count) ||
      text.ends_with(".000")) {
    throw Error(fmt::format("'{}' is not a number of jobs", text), {},
                "give a whole number from 1 up, or write none");
  }
  return static_cast<int>(count);
}

bool parse_switch(const std::string& text) {
  if (is_one_of(text, {"true", "yes", "on", "y"}) || text == "1") return true;
  if (is_one_of(text, {"false", "no", "off", "n"}) || text == "0") return false;
  throw Error(fmt::format("'{}' is neither true nor false", text), {}, "write one of the two");
}

std::string duration_text(Duration duration) {
  if (duration.count() < 60) return fmt::format("{:.3g}s", duration.count());
  const auto seconds = std::llround(duration.count());
  std::string text;
  for (const auto& [amount, unit] :
       {std::pair(seconds / 3600, 'h'), {seconds / 60 % 60, 'm'}, {seconds % 60, 's'}}) {
    if (amount > 0) text += fmt::format("{}{}{}", text.empty() ? "" : " ", amount, unit);
  }
  return text;
}

}  // namespace ttrace
