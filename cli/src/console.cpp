#include "console.h"

#include <fmt/format.h>
#include <unistd.h>

#include <array>
#include <sstream>
#include <utility>

#include "ttrace/quantities.h"
#include "ttrace/render.h"
#include "ttrace/shell.h"

namespace ttrace {
namespace {

/// CI services end a build that is silent for long.
constexpr std::chrono::seconds kHeartbeat{60};

bool is_terminal(int descriptor) {
  return isatty(descriptor) != 0 && environment_variable("TERM") != "dumb";
}

}  // namespace

/// With wrapping off, the terminal cuts the line to its own width.
void StatusLine::redraw(const std::string& line) {
  fmt::print(stderr, "\r\x1b[K\x1b[?7l{}\x1b[?7h", printable(line));
  drawn_ = true;
}

void StatusLine::clear() {
  if (std::exchange(drawn_, false)) std::ignore = std::fputs("\r\x1b[K", stderr);
}

void StatusLine::set(const std::string& status) {
  status_ = status;
  last_heartbeat_ = {};
  if (is_terminal(STDERR_FILENO)) {
    redraw("  " + status);
  } else {
    print_message(status);
  }
}

void StatusLine::update(std::chrono::seconds elapsed, const std::string& last_output) {
  const std::string line = fmt::format("{} ({}){}{}", status_, format_duration(elapsed),
                                       last_output.empty() ? "" : " | ", last_output);
  if (is_terminal(STDERR_FILENO)) {
    redraw(fmt::format("{} {}", std::string_view("|/-\\")[spinner_++ % 4], line));
  } else if (elapsed >= last_heartbeat_ + kHeartbeat) {
    last_heartbeat_ = elapsed;
    print_message(line);
  }
}

void print_message(const std::string& text) { fmt::print(stderr, "ttrace: {}\n", printable(text)); }

void print_report(const std::string& text) {
  if (!is_terminal(STDOUT_FILENO) || !environment_variable("NO_COLOR").empty()) {
    fmt::print("{}", text);
    return;
  }
  constexpr std::array<std::pair<std::string_view, int>, 5> kColours = {
      {{"MATCH ", 32}, {"DIVERGED ", 31}, {"ALSO ", 31}, {"INCOMPARABLE ", 33}, {"WAIVED ", 33}}};
  std::istringstream lines(text);
  for (std::string line; std::getline(lines, line);) {
    for (const auto& [word, colour] : kColours) {
      if (line.starts_with(word))
        line = fmt::format("\x1b[1;{}m{}\x1b[0m{}", colour, word, line.substr(word.size()));
    }
    fmt::print("{}\n", line);
  }
}

}  // namespace ttrace
