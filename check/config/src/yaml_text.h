#pragma once

#include <string>
#include <string_view>

#include "ttrace/yaml_file.h"

namespace ttrace {

/// A file's text in UTF-8 with plain spaces and line ends. Refuses what the parser would misread.
[[nodiscard]] std::string plain_yaml(const YamlFile& file, const std::string& bytes);

/// Refuses a key or value that does not say what its author sees in an editor.
void check_spelling(const YamlFile& file, int line, std::string_view text, bool quoted);

}  // namespace ttrace
