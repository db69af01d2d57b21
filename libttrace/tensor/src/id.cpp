#include "ttrace/id.h"

#include <fnmatch.h>

#include <algorithm>
#include <array>

namespace ttrace {
namespace {

constexpr std::array<std::string_view, 13> kRoles = {
    "input",     "output", "output_grad", "input_grad", "weight",      "buffer",     "gradient",
    "grad_norm", "state",  "update",      "master",     "start_state", "final_value"};

}  // namespace

std::string_view to_string(Role role) { return kRoles.at(static_cast<std::size_t>(role)); }

std::optional<Role> parse_role(std::string_view name) {
  const auto* found = std::ranges::find(kRoles, name);
  if (found == kRoles.end()) return std::nullopt;
  return static_cast<Role>(found - kRoles.begin());
}

std::string join_name(std::string_view parent, std::string_view child) {
  std::string name(parent);
  if (!parent.empty() && !child.empty()) name += '.';
  return name.append(child);
}

std::string to_string(const TensorId& id) {
  const bool activation = is_activation(id.role);
  std::string text = activation ? id.module : join_name(id.module, id.path);
  if (text.empty()) text = "<model>";
  if (id.call > 0) text += "#" + std::to_string(id.call);
  text.append(":").append(to_string(id.role));
  if (activation && !id.path.empty()) text += "(" + id.path + ")";
  if (id.recomputed) text += ":recomputed";
  return text;
}

bool matches(const std::string& pattern, const std::string& name) {
  return fnmatch(pattern.c_str(), name.c_str(), 0) == 0;
}

bool covers(const std::string& pattern, std::string name) {
  while (!matches(pattern, name)) {
    const auto dot = name.rfind('.');
    if (dot == std::string::npos) return false;
    name.resize(dot);
  }
  return true;
}

}  // namespace ttrace
