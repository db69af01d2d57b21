#include "ttrace/input_file.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

#include "ttrace/limits.h"
#include "ttrace/store.h"

namespace ttrace {
namespace {

namespace fs = std::filesystem;

Error unreadable(const fs::path& path, std::string evidence, std::string help) {
  return {fmt::format("cannot read {}", path.string()), {std::move(evidence)}, std::move(help)};
}

Error failed_call(const fs::path& path, int error) {
  return unreadable(path, std::generic_category().message(error),
                    "check the path, and who may read it");
}

void require_link_inside_folder(const fs::path& link) {
  std::error_code error;
  const fs::path folder = fs::canonical(fs::absolute(link).parent_path(), error);
  const fs::path target = fs::canonical(link, error);
  if (!error && std::ranges::mismatch(folder, target).in1 == folder.end()) return;
  throw unreadable(
      link,
      fmt::format("it is a link to {}, which {}", fs::read_symlink(link).string(),
                  error ? "leads nowhere" : "lies outside the trace's folder"),
      "put the file itself there, as `cp -L` or a hard link does; only the folder may be a link");
}

/// Opening a pipe waits for its writer, and opening a device may do anything.
void require_regular_file(const fs::path& path) {
  std::error_code ignored;
  if (fs::is_symlink(path, ignored)) require_link_inside_folder(path);
  const auto status = fs::status(path, ignored);
  if (!fs::exists(status) || fs::is_regular_file(status)) return;
  throw damaged_file(
      path, fs::is_directory(status) ? "it is a folder" : "it is a pipe, a socket or a device");
}

int json_depth(std::string_view text) {
  int depth = 0;
  int deepest = 0;
  bool quoted = false;
  for (std::size_t at = 0; at < text.size(); ++at) {
    const char letter = text[at];
    if (letter == '\\') ++at;
    if (letter == '"') quoted = !quoted;
    if (quoted) continue;
    if (letter == '[' || letter == '{') deepest = std::max(deepest, ++depth);
    if (letter == ']' || letter == '}') --depth;
  }
  return deepest;
}

}  // namespace

InputFile::InputFile(fs::path path, Origin origin) : path_(std::move(path)) {
  if (origin == Origin::trace) require_regular_file(path_);
  descriptor_ = ::open(path_.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor_ < 0) throw failed_call(path_, errno);
  struct stat status = {};
  regular_ = ::fstat(descriptor_, &status) == 0 && S_ISREG(status.st_mode);
  size_ = status.st_size;
}

InputFile::~InputFile() { ::close(descriptor_); }

std::string InputFile::read(std::int64_t offset, std::int64_t count) const {
  if (regular_) count = std::clamp<std::int64_t>(size_ - offset, 0, count);
  std::string bytes(static_cast<std::size_t>(count), '\0');
  std::int64_t done = 0;
  while (done < count) {
    const auto left = static_cast<std::size_t>(count - done);
    const auto got = regular_ ? ::pread(descriptor_, bytes.data() + done, left, offset + done)
                              : ::read(descriptor_, bytes.data() + done, left);
    if (got == 0) break;
    if (got < 0 && errno != EINTR) throw failed_call(path_, errno);
    done += std::max<std::int64_t>(got, 0);
  }
  bytes.resize(static_cast<std::size_t>(done));
  return bytes;
}

std::optional<std::string> read_trace_json(const fs::path& path, std::int64_t max_bytes) {
  if (std::error_code ignored; !fs::exists(fs::symlink_status(path, ignored))) return std::nullopt;
  const InputFile file(path, InputFile::Origin::trace);
  if (file.size() > max_bytes)
    throw damaged_file(path, fmt::format("it is larger than the limit of {} MiB", max_bytes >> 20));
  std::string text = file.read(0, max_bytes);
  // The parser would take it for the end.
  if (text.find('\0') != std::string::npos) throw damaged_file(path, "it holds a zero byte");
  if (json_depth(text) > kMaxJsonDepth)
    throw damaged_file(path, fmt::format("it nests deeper than the limit of {}", kMaxJsonDepth));
  return text;
}

Error damaged_file(const fs::path& path, std::string evidence) {
  return {fmt::format("{} is truncated, damaged or not a ttrace file", path.string()),
          {std::move(evidence)},
          "copy the trace again, or record it anew"};
}

Error newer_file(const fs::path& path, std::uint64_t format, int newest) {
  return {fmt::format("{} is from another version of ttrace", path.string()),
          {fmt::format("it has format {}, and this version reads up to {}", format, newest)},
          "upgrade ttrace"};
}

std::string json_checksum(const std::string& content) {
  return fmt::format("{:016x}", checksum(std::as_bytes(std::span(content))));
}

}  // namespace ttrace
