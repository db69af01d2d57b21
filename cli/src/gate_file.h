#pragma once

#include <functional>

#include "gate.h"
#include "ttrace/rules_file.h"

namespace ttrace {

/// Gives the rules in a file that a ttrace.yaml names.
using LoadRules = std::function<Rules(const std::filesystem::path&)>;

/// Reads a ttrace.yaml; docs/ci.md has the format. Throws `Error`, with the line.
[[nodiscard]] Gate read_gate_file(const std::filesystem::path& path,
                                  const LoadRules& load = load_rules);
[[nodiscard]] Gate parse_gate(const std::string& text, const std::string& source,
                              const LoadRules& load);

/// Applies one of that file's plain keys, such as "timeout", to the gate and to all its jobs. The
/// option of the same name does the same. Throws `Error`.
void apply_setting(Gate& gate, const std::string& key, const std::string& text,
                   const LoadRules& load = load_rules);

/// Keeps the candidates that the names or patterns select. Throws `Error` if one selects none.
void select_candidates(Gate& gate, const std::vector<std::string>& patterns);

}  // namespace ttrace
