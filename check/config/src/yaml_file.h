#pragma once

#include <yaml-cpp/yaml.h>

#include <filesystem>

#include "ttrace/error.h"

namespace ttrace {

/// A yaml-cpp node, with the lines that an error about it should name.
struct YamlValue {
  const YAML::Node node;  ///< Const, because assigning to a node edits the document.
  int line = 1;
  std::string key;  ///< Empty unless it is a map's value.
  int key_line = 1;
};

/// A hand-written YAML file. Every method throws an `Error` that names the file and the line.
class YamlFile {
 public:
  /// `title` completes "cannot read ...".
  YamlFile(const std::string& bytes, std::string title);
  /// Reads just enough of a file to parse it, or to refuse it for its size.
  [[nodiscard]] static std::string read(const std::filesystem::path& path);

  [[nodiscard]] const YamlValue& root() const { return root_; }
  [[noreturn]] void fail(int line, const std::string& what, std::string help) const;

  [[nodiscard]] const std::string& text(const YamlValue& value) const;
  /// The entries of a map, which may be null, with `<<` merged in. `expected` describes them.
  [[nodiscard]] std::vector<YamlValue> entries(const YamlValue& map,
                                               const std::string& expected) const;
  /// The same for a map whose keys are keywords. Each key is respelled as in `known`.
  [[nodiscard]] std::vector<YamlValue> fields(const YamlValue& map,
                                              const std::vector<std::string>& known) const;
  /// The one of `known` that `typed` spells, in any case. `noun` completes "'x' is no ...".
  [[nodiscard]] std::string keyword(const std::string& typed, int line,
                                    const std::vector<std::string>& known,
                                    const std::string& noun) const;
  /// The items of a list. A single value counts as a list of one.
  [[nodiscard]] static std::vector<YamlValue> items(const YamlValue& list);

  /// Calls `parse` on the value's text, and adds the line to an `Error` that it throws.
  template <typename Parse>
  auto parsed(const YamlValue& value, Parse parse) const {
    const std::string& typed = text(value);
    try {
      return parse(typed);
    } catch (const Error& error) {
      const auto& [summary, evidence, help] = error.problem();
      fail(value.line, evidence.empty() ? summary : summary + ": " + evidence.front(), help);
    }
  }

 private:
  /// The file's one document, or a null node.
  [[nodiscard]] YAML::Node load(const std::string& bytes) const;

  std::string title_;
  YamlValue root_;
};

}  // namespace ttrace
