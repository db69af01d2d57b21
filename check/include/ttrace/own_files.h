#pragma once

#include <filesystem>
#include <vector>

namespace ttrace {

/// The files of a folder that a new trace would replace. Throws `Error` if one of them has the name
/// of a trace's file, but nothing shows that ttrace wrote it.
[[nodiscard]] std::vector<std::filesystem::path> own_files(const std::filesystem::path& folder);

/// Removes all of those, or throws before it removes any.
void remove_own_files(const std::filesystem::path& folder);

}  // namespace ttrace
