#pragma once

#include "checks/check.h"

namespace ttrace {

/// The settings that may have given the two runs other samples: those in which they differ.
[[nodiscard]] inline std::vector<Evidence> other_data_settings(const CheckInput& in) {
  const auto& ours = in.reference.info().data_settings;
  std::vector<Evidence> found;
  for (const auto& [name, theirs] : in.candidate.info().data_settings) {
    const auto known = ours.find(name);
    if (known == ours.end() || known->second == theirs) continue;
    found.push_back(Evidence{
        "data-setting", {{"name", name}, {"candidate", theirs}, {"reference", known->second}}});
  }
  return found;
}

}  // namespace ttrace
