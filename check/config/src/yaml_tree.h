#pragma once

#include <string>

#include "ttrace/yaml_file.h"

namespace ttrace {

/// Parses a result of `plain_yaml`, with aliases and merges written out.
[[nodiscard]] YamlValue parse_yaml(const YamlFile& file, const std::string& text);

}  // namespace ttrace
