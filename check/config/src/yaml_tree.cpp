#include "yaml_tree.h"

#include <fmt/format.h>
#include <yaml-cpp/eventhandler.h>
#include <yaml-cpp/exceptions.h>
#include <yaml-cpp/parser.h>

#include <algorithm>
#include <map>
#include <optional>
#include <set>
#include <sstream>
#include <utility>

#include "ttrace/limits.h"
#include "yaml_text.h"

namespace ttrace {
namespace {

/// The parser lets the end of the file close a quote. This comment then ends up in the value.
constexpr std::string_view kLastComment = "#\x01";

/// Builds from the parser's events, so that a limit stops the parser as soon as it is passed.
class YamlBuilder : public YAML::EventHandler {
 public:
  YamlBuilder(const YamlFile& file, const std::string& text) : file_(file), text_(text) {}

  YamlValue take() { return std::move(root_); }

  void OnDocumentStart(const YAML::Mark& mark) override {
    // The parser would find empty documents in front of it without end.
    if (std::exchange(document_, mark.pos) == mark.pos)
      file_.fail(mark.line + 1, "a comma, a colon or a bracket is out of place", "remove it");
  }
  void OnDocumentEnd() override { anchors_.clear(); }

  /// The parser places an absent value at whatever follows it, so its key's line stands in.
  void OnNull(const YAML::Mark& /*mark*/, YAML::anchor_t anchor) override {
    YamlValue value;
    if (!open_.empty()) {
      const Open& parent = open_.back();
      value.line = parent.key ? parent.key->line : parent.value.line;
    }
    count(value, value.line, open_.size());
    add(std::move(value), anchor);
  }

  void OnAlias(const YAML::Mark& mark, YAML::anchor_t anchor) override {
    const auto found = anchors_.find(anchor);
    if (found == anchors_.end())
      file_.fail(mark.line + 1, "an alias holds itself without end",
                 "write out what it stands for");
    count(found->second, mark.line + 1, open_.size());
    add(found->second, YAML::NullAnchor);
  }

  void OnScalar(const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor,
                const std::string& text) override {
    if (text.find(kLastComment) != std::string::npos)
      file_.fail(mark.line + 1, "a quote opens here and is never closed", "close it");
    check_spelling(file_, mark.line + 1, text, tag == "!");
    add(begin({.kind = YamlValue::Kind::text, .text = text}, mark, tag), anchor);
  }

  void OnSequenceStart(const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor,
                       YAML::EmitterStyle::value /*style*/) override {
    open_.push_back({begin({.kind = YamlValue::Kind::list}, mark, tag), anchor});
  }
  void OnSequenceEnd() override { close(); }

  void OnMapStart(const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor,
                  YAML::EmitterStyle::value /*style*/) override {
    open_.push_back({begin({.kind = YamlValue::Kind::map}, mark, tag), anchor});
  }
  void OnMapEnd() override { close(); }

 private:
  struct Open {
    YamlValue value;
    YAML::anchor_t anchor = YAML::NullAnchor;
    std::optional<YamlValue> key;  ///< While it waits for its value.
    std::set<std::string> keys;
    std::vector<YamlValue> merged;
  };

  YamlValue begin(YamlValue value, const YAML::Mark& mark, const std::string& tag) {
    value.line = mark.line + 1;
    // Quoted text has the tag "!" too, and a command that starts with "! " would lose it.
    const auto at = static_cast<std::size_t>(mark.pos);
    if (tag.starts_with('!') && (tag.size() > 1 || (at < text_.size() && text_[at] == '!'))) {
      file_.fail(value.line, fmt::format("YAML takes '{}' for a tag", tag),
                 "put the value in quotes");
    }
    count(value, value.line, open_.size());
    return value;
  }

  /// Called for each value and for each copy of one, before the copy is made.
  void count(const YamlValue& value, int line, std::size_t depth) {
    if (depth > kDeepestYaml) {
      file_.fail(line, fmt::format("it nests deeper than the limit of {}", kDeepestYaml),
                 "check its brackets and its indentation");
    }
    bytes_ += std::ssize(value.text) + std::ssize(value.key);
    if (++values_ > kMostYamlValues || bytes_ > kMostYamlText) {
      file_.fail(
          line,
          fmt::format("it is past the limit of {} values or {} MiB, with aliases written out",
                      kMostYamlValues, kMostYamlText >> 20),
          "repeat less; one pattern with a * can stand for many lines");
    }
    for (const YamlValue& child : value.children) count(child, line, depth + 1);
  }

  void add(YamlValue value, YAML::anchor_t anchor) {
    if (anchor != YAML::NullAnchor) {
      count(value, value.line, 0);
      anchors_[anchor] = value;
    }
    if (open_.empty()) {
      if (value.kind == YamlValue::Kind::absent) return;
      if (root_.kind != YamlValue::Kind::absent)
        file_.fail(value.line, "a second document starts", "join the two");
      root_ = std::move(value);
    } else if (Open& parent = open_.back(); parent.value.kind == YamlValue::Kind::list) {
      parent.value.children.push_back(std::move(value));
    } else if (!parent.key) {
      parent.key = std::move(value);
    } else {
      add_entry(parent, *std::exchange(parent.key, std::nullopt), std::move(value));
    }
  }

  void add_entry(Open& map, const YamlValue& key, YamlValue value) const {
    value.key = file_.text(key);
    value.key_line = key.line;
    if (!map.keys.insert(value.key).second)
      file_.fail(key.line, fmt::format("'{}' stands twice", value.key), "keep one");
    if (value.key == "<<") {
      map.merged = YamlFile::items(value);
    } else {
      map.value.children.push_back(std::move(value));
    }
  }

  void close() {
    Open done = std::move(open_.back());
    open_.pop_back();
    for (const YamlValue& other : done.merged) {
      for (const YamlValue& child : file_.entries(other, "a map to merge")) {
        if (done.keys.insert(child.key).second) done.value.children.push_back(child);
      }
    }
    add(std::move(done.value), done.anchor);
  }

  const YamlFile& file_;
  const std::string& text_;
  YamlValue root_;
  std::vector<Open> open_;
  std::map<YAML::anchor_t, YamlValue> anchors_;
  int document_ = -1;
  int values_ = 0;
  std::int64_t bytes_ = 0;
};

}  // namespace

YamlValue parse_yaml(const YamlFile& file, const std::string& text) {
  // The byte order mark keeps the parser from guessing at the encoding.
  std::istringstream stream(fmt::format("\xEF\xBB\xBF{}{}\n", text, kLastComment));
  YamlBuilder builder(file, text);
  try {
    for (YAML::Parser parser(stream); parser.HandleNextDocument(builder);) {
    }
  } catch (const YAML::Exception& failure) {
    const auto lines = static_cast<int>(std::ranges::count(text, '\n'));
    file.fail(std::max(std::min(failure.mark.line + 1, lines), 1), failure.msg,
              "line up the keys of a map, leave a space after each one's colon, and put a value in "
              "quotes if it starts with * or a quote, or holds a colon");
  }
  return builder.take();
}

}  // namespace ttrace
