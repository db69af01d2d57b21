#include "yaml_file.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "ttrace/input_file.h"
#include "ttrace/limits.h"
#include "ttrace/quantities.h"
#include "ttrace/suggest.h"

namespace ttrace {
namespace {

/// yaml-cpp places a null node at whatever follows it, so the parent's line is used instead.
YamlValue located(const YAML::Node& node, int parent_line) {
  return {node, node.IsNull() ? parent_line : node.Mark().line + 1};
}

}  // namespace

YamlFile::YamlFile(const std::string& bytes, std::string title)
    : title_(std::move(title)), root_(located(load(bytes), 1)) {}

std::string YamlFile::read(const std::filesystem::path& path) {
  return InputFile(path, InputFile::Origin::user).read(0, kMaxYamlBytes + 1);
}

void YamlFile::fail(int line, const std::string& what, std::string help) const {
  throw Error("cannot read " + title_, {fmt::format("line {}: {}", line, what)}, std::move(help));
}

const std::string& YamlFile::text(const YamlValue& value) const {
  if (value.node.IsScalar()) return value.node.Scalar();
  if (!value.node.IsNull()) fail(value.line, "expected one value", "put it in quotes");
  if (!value.key.empty())
    fail(value.line, fmt::format("'{}' has no value", value.key), "write one after the colon");
  fail(value.line, "a key or an item from here on is empty or null",
       "remove it, or put it in quotes");
}

// yaml-cpp keeps both of two equal keys, and takes `<<` for an ordinary one.
std::vector<YamlValue> YamlFile::entries(const YamlValue& map, const std::string& expected) const {
  if (!map.node.IsMap() && !map.node.IsNull())
    fail(map.line, "expected " + expected,
         "write `key: value` lines, with a space after the colon");
  std::vector<YamlValue> found;
  std::vector<YamlValue> merged;
  std::set<std::string> keys;
  for (const auto& pair : map.node) {
    const YamlValue key = located(pair.first, map.line);
    const YamlValue entry{pair.second, located(pair.second, key.line).line, text(key), key.line};
    if (!keys.insert(entry.key).second)
      fail(key.line, fmt::format("'{}' stands twice", entry.key), "keep one");
    if (entry.key == "<<") {
      merged = items(entry);
    } else {
      found.push_back(entry);
    }
  }
  for (const YamlValue& other : merged) {
    for (const YamlValue& entry : entries(other, "a map to merge")) {
      if (keys.insert(entry.key).second) found.push_back(entry);
    }
  }
  return found;
}

std::vector<YamlValue> YamlFile::fields(const YamlValue& map,
                                        const std::vector<std::string>& known) const {
  auto found = entries(map, fmt::format("keys such as '{}'", known.front()));
  std::set<std::string> keys;
  for (YamlValue& field : found) {
    field.key = keyword(field.key, field.key_line, known, "key here");
    if (!keys.insert(field.key).second)
      fail(field.key_line, fmt::format("'{}' stands twice", field.key), "keep one");
  }
  return found;
}

std::string YamlFile::keyword(const std::string& typed, int line,
                              const std::vector<std::string>& known,
                              const std::string& noun) const {
  std::string word = lower_case(typed);
  std::ranges::replace_if(word, [](char letter) { return letter == '_' || letter == ' '; }, '-');
  if (std::ranges::count(known, word) == 0)
    fail(line, fmt::format("'{}' is no {}", typed, noun), suggest(word, known));
  return word;
}

std::vector<YamlValue> YamlFile::items(const YamlValue& list) {
  if (list.node.IsScalar() || list.node.IsMap()) return {list};
  std::vector<YamlValue> found;
  for (const auto& item : list.node) found.push_back(located(item, list.line));
  return found;
}

}  // namespace ttrace
