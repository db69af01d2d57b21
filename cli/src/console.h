#pragma once

#include <chrono>
#include <string>

namespace ttrace {

/// Prints a line to standard error.
void print_message(const std::string& text);

/// Prints to standard output, with the verdicts in colour if that is a terminal.
void print_report(const std::string& text);

/// Progress on standard error: one line that is redrawn on a terminal, and plain lines elsewhere.
class StatusLine {
 public:
  void set(const std::string& status);
  /// To be called a few times a second while a job runs.
  void update(std::chrono::seconds elapsed, const std::string& last_output);
  /// To be called before anything else is printed.
  void clear();

 private:
  void redraw(const std::string& line);

  std::string status_;
  std::chrono::seconds last_heartbeat_{0};
  std::size_t spinner_ = 0;
  bool drawn_ = false;
};

}  // namespace ttrace
