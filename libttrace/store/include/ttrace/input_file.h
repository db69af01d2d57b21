#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

#include "ttrace/error.h"

namespace ttrace {

/// A file that is open for reading. All failures throw `Error`, with its name.
class InputFile {
 public:
  enum class Origin : std::uint8_t {
    user,   ///< Named by the user, so it may be anything that can be read, such as a pipe.
    trace,  ///< Found in a trace's folder: a regular file, or a link to one inside that folder.
  };

  InputFile(std::filesystem::path path, Origin origin);
  InputFile(const InputFile&) = delete;
  InputFile& operator=(const InputFile&) = delete;
  ~InputFile();

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  /// Meaningful only for a regular file.
  [[nodiscard]] std::int64_t size() const { return size_; }
  /// Fewer bytes only if the file ends. A pipe ignores `offset`.
  [[nodiscard]] std::string read(std::int64_t offset, std::int64_t count) const;

 private:
  std::filesystem::path path_;
  int descriptor_ = -1;
  std::int64_t size_ = 0;
  bool regular_ = false;
};

/// The text of a JSON file of a trace's folder, which is safe to parse: it has at most
/// `max_bytes` and does not nest deeply. Nothing if the folder has no entry of that name.
[[nodiscard]] std::optional<std::string> read_trace_json(const std::filesystem::path& path,
                                                         std::int64_t max_bytes);

/// The checksum that a JSON file of a trace stores beside its content, in hexadecimal.
[[nodiscard]] std::string json_checksum(const std::string& content);

/// The errors for a trace's file that is damaged, and for one in a newer format.
[[nodiscard]] Error damaged_file(const std::filesystem::path& path, std::string evidence);
[[nodiscard]] Error newer_file(const std::filesystem::path& path, std::uint64_t format, int newest);

}  // namespace ttrace
