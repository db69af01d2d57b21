#include "folder_claim.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

#include "ttrace/error.h"
#include "ttrace/own_files.h"
#include "ttrace/run.h"

namespace ttrace {

namespace fs = std::filesystem;

FolderClaim::FolderClaim(const fs::path& folder) {
  std::error_code error;
  fs::create_directories(folder, error);
  if (error) {
    throw Error(fmt::format("cannot create the folder {}", folder.string()), {error.message()},
                "choose another one");
  }
  descriptor_ = ::open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (::flock(descriptor_, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK) return;
  ::close(descriptor_);
  throw Error(fmt::format("another job is being recorded into {}", folder.string()), {},
              "give each job a folder of its own");
}

// It delegates, so that the destructor unlocks the folder if this throws.
FolderClaim::FolderClaim(const fs::path& folder, bool overwrite) : FolderClaim(folder) {
  const auto files = own_files(folder);
  const bool has_steps = std::ranges::any_of(
      files, [](const fs::path& file) { return file.filename().string().starts_with("step"); });
  if (!overwrite && !files.empty() && (has_steps || !read_run(folder))) {
    throw Error(
        fmt::format("{} already holds a trace{}", folder.string(), has_steps ? "" : "'s files"), {},
        "record into a new folder, or pass --overwrite");
  }
  for (const fs::path& file : files) fs::remove(file);
}

FolderClaim::~FolderClaim() {
  if (descriptor_ < 0) return;
  ::flock(descriptor_, LOCK_UN);  // The job's keeper shares the descriptor, and may outlive it.
  ::close(descriptor_);
}

}  // namespace ttrace
