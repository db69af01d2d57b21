#pragma once

#include "ttrace/conversion.h"
#include "yaml_file.h"

namespace ttrace {

/// Reads one entry under `weights`.
[[nodiscard]] Conversion read_conversion(const YamlFile& file, const YamlValue& entry);

}  // namespace ttrace
