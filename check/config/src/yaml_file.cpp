#include "ttrace/yaml_file.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <set>

#include "ttrace/input_file.h"
#include "ttrace/limits.h"
#include "ttrace/suggest.h"
#include "yaml_text.h"
#include "yaml_tree.h"

namespace ttrace {
namespace {

using YamlKind = YamlValue::Kind;

std::string as_keyword(const std::string& typed) {
  std::string word = lower_case(typed);
  std::ranges::replace_if(word, [](char letter) { return letter == '_' || letter == ' '; }, '-');
  return word;
}

}  // namespace

YamlFile::YamlFile(const std::string& text, std::string title) : title_(std::move(title)) {
  root_ = parse_yaml(*this, plain_yaml(*this, text));
}

std::string YamlFile::read(const std::filesystem::path& path) {
  return InputFile(path, InputFile::Origin::user).read(0, kLargestYaml + 1);
}

void YamlFile::fail(int line, const std::string& what, std::string help) const {
  throw Error("cannot read " + title_, {fmt::format("line {}: {}", line, what)}, std::move(help));
}

const std::string& YamlFile::text(const YamlValue& value) const {
  if (value.kind == YamlKind::absent && !value.key.empty())
    fail(value.line, fmt::format("'{}' has no value", value.key), "write one after the colon");
  if (value.kind == YamlKind::absent)
    fail(value.line, "a key or an item from here on is empty or null",
         "remove it, or put it in quotes");
  if (value.kind != YamlKind::text) fail(value.line, "expected one value", "put it in quotes");
  return value.text;
}

const std::vector<YamlValue>& YamlFile::entries(const YamlValue& value,
                                                const std::string& expected) const {
  if (value.kind != YamlKind::map && value.kind != YamlKind::absent)
    fail(value.line, "expected " + expected,
         "write `key: value` lines, with a space after the colon");
  return value.children;
}

std::vector<YamlValue> YamlFile::fields(const YamlValue& value,
                                        const std::vector<std::string>& known) const {
  auto found = entries(value, fmt::format("keys such as '{}'", known.front()));
  std::set<std::string> seen;
  for (YamlValue& field : found) {
    field.key = keyword({YamlKind::text, field.key_line, field.key}, known, "key here");
    if (!seen.insert(field.key).second)
      fail(field.key_line, fmt::format("'{}' stands twice", field.key), "keep one");
  }
  return found;
}

std::string YamlFile::keyword(const YamlValue& value, const std::vector<std::string>& known,
                              const std::string& noun) const {
  std::string word = as_keyword(text(value));
  if (std::ranges::count(known, word) == 0)
    fail(value.line, fmt::format("'{}' is no {}", value.text, noun), suggest(word, known));
  return word;
}

std::vector<YamlValue> YamlFile::items(const YamlValue& value) {
  if (value.kind == YamlKind::absent || value.kind == YamlKind::list) return value.children;
  return {value};
}

std::string lower_case(std::string text) {
  for (char& letter : text)
    letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  return text;
}

}  // namespace ttrace
