#include "ttrace/shell.h"

#include <cstdlib>

namespace ttrace {

std::string shell_join(const std::vector<std::string>& arguments) {
  if (arguments.size() == 3 && arguments[0] == "sh" && arguments[1] == "-c") return arguments[2];
  std::string line;
  for (const std::string& argument : arguments) {
    if (!line.empty()) line += ' ';
    if (!argument.empty() &&
        argument.find_first_of(" \t\n'\"\\$`*?;&|<>()#~{}[]") == std::string::npos) {
      line += argument;
      continue;
    }
    line += '\'';
    for (const char letter : argument)
      line += letter == '\'' ? std::string("'\\''") : std::string(1, letter);
    line += '\'';
  }
  return line;
}

std::string environment_variable(const std::string& name) {
  const char* value = std::getenv(name.c_str());  // NOLINT(concurrency-mt-unsafe): nothing sets any
  return value == nullptr ? "" : value;
}

}  // namespace ttrace
