#pragma once

#include <filesystem>

namespace ttrace {

/// Makes a folder ready for a recording, and keeps other recordings out of it. Before a job's first
/// step, its folder looks like that of one which failed. Not every file system can lock, least of
/// all between nodes.
class FolderClaim {
 public:
  /// Removes what a failed job left, and a trace only with `overwrite`. Throws `Error`.
  FolderClaim(const std::filesystem::path& folder, bool overwrite);
  FolderClaim(const FolderClaim&) = delete;
  FolderClaim& operator=(const FolderClaim&) = delete;
  ~FolderClaim();

 private:
  explicit FolderClaim(const std::filesystem::path& folder);

  int descriptor_ = -1;
};

}  // namespace ttrace
