#pragma once

#include <filesystem>
#include <string>

#include "ttrace/rules.h"

namespace ttrace {

/// Reads a rules file, as docs/reference/rules.md describes it. Throws `Error`, with the line.
[[nodiscard]] Rules load_rules(const std::filesystem::path& path);
/// The same from a file's bytes. `source` names the file in messages.
[[nodiscard]] Rules parse_rules(const std::string& text, const std::string& source);

/// A rules file that says these conversions.
[[nodiscard]] std::string to_rules_file(const std::vector<Conversion>& conversions);

}  // namespace ttrace
