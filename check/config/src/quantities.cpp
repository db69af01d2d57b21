// CLI11's unit validators are not used: they take no "1h30m", "1:30:00" or "0.1%", read a bare
// "h" as an hour, and round to six digits.
#include "ttrace/quantities.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <climits>
#include <cmath>
#include <map>
#include <sstream>

#include "ttrace/error.h"

namespace ttrace {
namespace {

/// A number and what follows it: "1h 30m" is two terms, and "1:30:00" three.
struct Term {
  double number = NAN;  ///< NaN if it is missing or negative, which then fails any range check.
  std::string unit;
};

/// Gives at least one term, and stops after one that has no number.
std::vector<Term> split_terms(const std::string& typed) {
  const std::string text = lower_case(typed);
  const auto skip_spaces = [&](std::size_t at) {
    return std::min(text.find_first_not_of(" \t\n", at), text.size());
  };
  std::vector<Term> terms;
  std::size_t at = skip_spaces(0);
  do {
    Term& term = terms.emplace_back();
    at = skip_spaces(std::from_chars(&text[at], &text[text.size()], term.number).ptr - text.data());
    if (!std::isfinite(term.number) || term.number < 0) term.number = NAN;
    term.unit = text.substr(at, text.find_first_of(".0123456789 \t\n", at) - at);
    at = skip_spaces(at + term.unit.size());
  } while (at < text.size() && !std::isnan(terms.back().number));
  return terms;
}

bool is_one_of(const std::string& text, std::initializer_list<std::string_view> words) {
  std::istringstream stream(lower_case(text));
  std::string word;
  return stream >> word && std::ranges::count(words, word) > 0 && !(stream >> word);
}

bool means_no_limit(const std::string& text) {
  return is_one_of(text, {"none", "off", "never", "unlimited"});
}

double to_seconds(const std::vector<Term>& terms) {
  static const std::map<std::string, double> kUnits = {
      {"ms", 1e-3},   {"s", 1},    {"sec", 1},   {"second", 1},  {"m", 60},    {"min", 60},
      {"minute", 60}, {"h", 3600}, {"hr", 3600}, {"hour", 3600}, {"d", 86400}, {"day", 86400}};
  // Only with all three parts: "1:30" could be hours or minutes.
  if (terms.size() == 3 && terms[0].unit == ":" && terms[1].unit == ":" && terms[2].unit.empty())
    return (terms[0].number * 3600) + (terms[1].number * 60) + terms[2].number;
  double seconds = 0;
  for (auto [number, unit] : terms) {
    if (unit.size() > 2 && unit.ends_with('s')) unit.pop_back();
    seconds += kUnits.contains(unit) ? number * kUnits.at(unit) : NAN;
  }
  return seconds;
}

}  // namespace

double parse_rate(const std::string& text) {
  const auto terms = split_terms(text);
  const auto& [number, unit] = terms[0];
  const double rate = unit == "%" ? number / 100 : number;
  if (terms.size() > 1 || (unit != "%" && !unit.empty()) || !(rate > 0 && rate < 1)) {
    throw Error(fmt::format("'{}' is not a false-alarm rate", text), {},
                "give a share between 0 and 1, such as 0.001, 1e-3 or 0.1%");
  }
  return rate;
}

Duration parse_duration(const std::string& text) {
  if (means_no_limit(text)) return kNoLimit;
  const double seconds = to_seconds(split_terms(text));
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

int parse_step(const std::string& text) {
  if (text.empty() || text.size() > 9 || text.find_first_not_of("0123456789") != std::string::npos)
    throw Error(fmt::format("'{}' is no step", text), {}, "write its number, counted from 0");
  return std::stoi(text);
}

int parse_job_count(const std::string& text) {
  if (means_no_limit(text)) return INT_MAX;
  const auto terms = split_terms(text);
  const double count = terms.size() == 1 && terms[0].unit.empty() ? terms[0].number : NAN;
  // "1.000" is a thousand in much of the world.
  if (!(count >= 1 && count <= INT_MAX) || count != std::floor(count) || text.ends_with(".000")) {
    throw Error(fmt::format("'{}' is not a number of jobs", text), {},
                "give a whole number from 1 up, or write none");
  }
  return static_cast<int>(count);
}

bool parse_bool(const std::string& text) {
  if (is_one_of(text, {"true", "yes", "on", "y"}) || text == "1") return true;
  if (is_one_of(text, {"false", "no", "off", "n"}) || text == "0") return false;
  throw Error(fmt::format("'{}' is neither true nor false", text), {}, "write one of the two");
}

std::string format_duration(Duration duration) {
  if (duration.count() < 60) return fmt::format("{:.3g}s", duration.count());
  const auto seconds = std::llround(duration.count());
  std::string text;
  for (const auto& [amount, unit] :
       {std::pair(seconds / 3600, 'h'), {seconds / 60 % 60, 'm'}, {seconds % 60, 's'}}) {
    if (amount > 0) text += fmt::format("{}{}{}", text.empty() ? "" : " ", amount, unit);
  }
  return text;
}

std::string lower_case(std::string text) {
  std::ranges::transform(text, text.begin(), [](unsigned char c) { return std::tolower(c); });
  return text;
}

}  // namespace ttrace
