#pragma once

#include <string>
#include <vector>

namespace ttrace {

/// The arguments as one would type them in a shell. `sh -c COMMAND` gives just the command.
[[nodiscard]] std::string shell_join(const std::vector<std::string>& arguments);

/// Empty if it is not set.
[[nodiscard]] std::string environment_variable(const std::string& name);

}  // namespace ttrace
