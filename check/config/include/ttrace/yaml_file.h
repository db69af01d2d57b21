#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "ttrace/error.h"

namespace ttrace {

/// A value in a YAML file, with the line that an error about it should name.
struct YamlValue {
  enum class Kind : std::uint8_t { absent, text, list, map };

  Kind kind = Kind::absent;
  int line = 1;
  std::string text;
  std::vector<YamlValue> children;
  std::string key;  ///< If it stands in a map.
  int key_line = 1;
};

/// A file that people type. It may have a byte order mark and any line ends, and keywords may be
/// in any case. Whatever does not fit throws an `Error` that names the file and the line.
class YamlFile {
 public:
  /// `title` completes "cannot read ...".
  YamlFile(const std::string& text, std::string title);
  /// As much of a file as the constructor needs to parse it, or to refuse it for its size.
  [[nodiscard]] static std::string read(const std::filesystem::path& path);

  [[nodiscard]] const YamlValue& root() const { return root_; }

  [[noreturn]] void fail(int line, const std::string& what, std::string help) const;

  [[nodiscard]] const std::string& text(const YamlValue& value) const;
  /// The entries of a map, which may be absent. `expected` says in words what they should be.
  [[nodiscard]] const std::vector<YamlValue>& entries(const YamlValue& value,
                                                      const std::string& expected) const;
  /// The same, for a map whose keys are keywords. Each key is spelled as in `known`.
  [[nodiscard]] std::vector<YamlValue> fields(const YamlValue& value,
                                              const std::vector<std::string>& known) const;
  /// The one of `known` that the value spells. `noun` completes "'x' is no ...".
  [[nodiscard]] std::string keyword(const YamlValue& value, const std::vector<std::string>& known,
                                    const std::string& noun) const;
  /// The items of a list. A single value counts as a list of one.
  [[nodiscard]] static std::vector<YamlValue> items(const YamlValue& value);

  /// Calls `parse` on the value's text, and gives the line to an `Error` that it throws.
  template <typename Parse>
  [[nodiscard]] auto parsed(const YamlValue& value, Parse parse) const {
    const std::string& typed = text(value);
    try {
      return parse(typed);
    } catch (const Error& error) {
      fail(value.line, error.problem().summary, error.problem().help);
    }
  }

 private:
  std::string title_;
  YamlValue root_;
};

[[nodiscard]] std::string lower_case(std::string text);

}  // namespace ttrace
