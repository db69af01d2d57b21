#include <stdexcept>

#include "targets.h"
#include "ttrace/gate_file.h"

namespace ttrace::fuzz {
namespace {

template <typename Load>
bool accepts(Load load) {
  try {
    load();
    return true;
  } catch (const Error& error) {
    const Problem& problem = error.problem();
    if (problem.summary.find("typed.yaml") == std::string::npos || problem.evidence.empty() ||
        !problem.evidence.front().starts_with("line ") || problem.help.empty()) {
      throw std::logic_error("a refusal lacks the file, the line or the help: " +
                             to_string(problem));
    }
    return false;
  }
}

void use(const Rules& rules) {
  const TensorId id{.module = "decoder.layers.11.self_attention.linear_qkv", .path = "x"};
  std::ignore = rules.rename(id.module);
  std::ignore = rules.layout(id);
  std::ignore = rules.ignores(id);
  std::ignore = rules.waiver({.module = id.module});
  std::ignore = rules.unused();
}

/// No path that an input names is opened.
Rules stand_in_rules(const std::filesystem::path& path) {
  return parse_rules(path.extension() == ".yaml" ? "ignore: a" : "wrong", path);
}

}  // namespace

bool yaml_target(std::string_view text) {
  const std::string typed(text);
  const bool as_rules = accepts([&] { use(parse_rules(typed, "typed.yaml")); });
  const bool as_gate = accepts([&] { return parse_gate(typed, "typed.yaml", stand_in_rules); });
  return as_rules || as_gate;
}

}  // namespace ttrace::fuzz
