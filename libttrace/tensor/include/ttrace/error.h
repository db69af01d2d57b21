#pragma once

#include <stdexcept>
#include <string>
#include <vector>

namespace ttrace {

/// An error message: what failed, the evidence, and the next step.
struct Problem {
  std::string summary;
  std::vector<std::string> evidence;
  std::string help;
};

/// The summary, the evidence indented below it, and a `help:` line.
[[nodiscard]] std::string to_string(const Problem& problem);

/// Bad input or a failed system call. The command line turns it into exit status 2.
class Error : public std::runtime_error {
 public:
  explicit Error(Problem problem);
  Error(std::string summary, std::vector<std::string> evidence, std::string help);

  [[nodiscard]] const Problem& problem() const noexcept { return problem_; }

 private:
  Problem problem_;
};

}  // namespace ttrace
