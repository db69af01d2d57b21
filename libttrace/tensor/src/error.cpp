#include "ttrace/error.h"

#include <utility>

namespace ttrace {

std::string to_string(const Problem& problem) {
  std::string text = problem.summary;
  for (const auto& line : problem.evidence) text += "\n  " + line;
  if (!problem.help.empty()) text += "\nhelp: " + problem.help;
  return text;
}

Error::Error(Problem problem)
    : std::runtime_error(to_string(problem)), problem_(std::move(problem)) {}

Error::Error(std::string summary, std::vector<std::string> evidence, std::string help)
    : Error(Problem{std::move(summary), std::move(evidence), std::move(help)}) {}

}  // namespace ttrace
