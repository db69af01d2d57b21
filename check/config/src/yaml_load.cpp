// Hands a file to yaml-cpp, and refuses what yaml-cpp would misread or never finish reading.
#include <fmt/format.h>
#include <iconv.h>
#include <yaml-cpp/eventhandler.h>

#include <algorithm>
#include <regex>
#include <utility>

#include "ttrace/limits.h"
#include "yaml_file.h"

namespace ttrace {
namespace {

constexpr const char* kSaveAsUtf8 = "save the file as UTF-8 text";
/// Appended to the text. yaml-cpp lets the end of the file close a quote, and this comment then
/// shows up in the value.
constexpr std::string_view kSentinel = "#\x01";

int last_line(std::string_view text) {
  return static_cast<int>(std::ranges::count(text, '\n')) + 1;
}

/// Fails at the first invalid character. `bytes` start on line `line`.
std::string to_utf8(const YamlFile& file, int line, std::string bytes, const char* encoding) {
  std::string text(2 * bytes.size(), '\0');
  char* in = bytes.data();
  char* out = text.data();
  std::size_t in_left = bytes.size();
  std::size_t out_left = text.size();
  if (iconv_t converter = iconv_open("UTF-8", encoding); std::intptr_t(converter) != -1) {
    iconv(converter, &in, &in_left, &out, &out_left);
    iconv_close(converter);
  }
  text.resize(text.size() - out_left);
  if (in_left == 0) return text;
  file.fail(line + last_line(text) - 1, fmt::format("it is not valid {}", encoding), kSaveAsUtf8);
}

/// yaml-cpp decodes UTF-16 too, but the sentinel and these repairs need the text. It does not end
/// a line at a lone CR, and takes no-break spaces and a joined file's byte order mark for letters.
std::string normalized(const YamlFile& file, std::string text) {
  const bool big_endian = text.starts_with("\xFE\xFF") || text.starts_with('\0');
  if (big_endian || text.starts_with("\xFF\xFE") || text.find('\0') == 1)
    text = to_utf8(file, 1, text, big_endian ? "UTF-16BE" : "UTF-16LE");
  for (const auto& [pattern, replacement] :
       {std::pair("\r{0,2}\n|\r", "\n"), {"(^|\n)(\uFEFF){1,2}", "$1"}, {"\u00A0", " "}})
    text = std::regex_replace(text, std::regex(pattern), replacement);

  std::string result;
  std::istringstream lines(text);
  int number = 1;
  for (std::string line; std::getline(lines, line); result += line + "\n", ++number) {
    const auto first = line.find_first_not_of(" \t");
    for (const unsigned char letter : line) {
      if (letter >= ' ' || letter == '\t') continue;
      file.fail(number, fmt::format("it holds the control character {:#04x}", letter), kSaveAsUtf8);
    }
    if (first == std::string::npos) {
      line.clear();
    } else if (line.starts_with("```")) {
      file.fail(number, "a Markdown fence was copied along", "delete the lines of backticks");
    } else if (line.find('\t') < first && !result.ends_with("\\\n")) {
      if (line[first] != '#') file.fail(number, "it is indented with a tab", "indent with spaces");
      std::fill_n(line.begin(), first, ' ');
    }
  }
  return result;
}

/// Checks the parser's events before any node is built, so that a limit stops it at once.
class YamlValidator : public YAML::EventHandler {
 public:
  using Mark = const YAML::Mark&;
  using Text = const std::string&;
  using Anchor = YAML::anchor_t;
  using Style = YAML::EmitterStyle::value;

  YamlValidator(const YamlFile& file, Text text) : file_(file), text_(text) {}

  void OnDocumentStart(Mark mark) override {
    // In front of such a token, yaml-cpp finds empty documents without end.
    if (std::exchange(document_start_, mark.pos) == mark.pos)
      fail(mark, "a comma, a colon or a bracket is out of place", "remove it");
  }
  void OnDocumentEnd() override { anchored_.clear(); }
  void OnNull(Mark mark, Anchor anchor) override { count(mark, anchored_[anchor] = {1, 0}); }
  void OnSequenceStart(Mark mark, Text tag, Anchor anchor, Style) override {
    open(mark, tag, anchor);
  }
  void OnMapStart(Mark mark, Text tag, Anchor anchor, Style) override { open(mark, tag, anchor); }
  void OnSequenceEnd() override { close(); }
  void OnMapEnd() override { close(); }

  void OnAlias(Mark mark, Anchor anchor) override {
    if (!anchored_.contains(anchor))
      fail(mark, "an alias holds itself without end", "write out what it stands for");
    count(mark, anchored_.at(anchor));
  }

  void OnScalar(Mark mark, Text tag, Anchor anchor, Text value) override {
    const auto holds = [&](auto part) { return value.find(part) != std::string::npos; };
    if (holds(kSentinel)) fail(mark, "a quote opens here and is never closed", "close it");
    to_utf8(file_, mark.line + 1, value, "UTF-8");
    if (holds('\0') || holds("\u200B") || holds("\uFEFF"))
      fail(mark, "it holds an invisible character", "type the line again");
    for (const char* quote : {"\u2018", "\u2019", "\u201C", "\u201D", "\u201E"}) {
      if (tag != "!" && value.starts_with(quote))
        fail(mark, fmt::format("{} is a typographic quote", quote), "write ' or \" instead");
    }
    refuse_tag(mark, tag);
    count(mark, anchored_[anchor] = {1, std::ssize(value)});
  }

 private:
  /// With aliases written out.
  struct Size {
    std::int64_t values = 0;
    std::int64_t bytes = 0;
  };

  [[noreturn]] void fail(Mark mark, Text what, Text help) const {
    file_.fail(mark.line + 1, what, help);
  }

  /// A command such as `! grep nan log` would lose its "!". Quoted text has the tag "!" too.
  void refuse_tag(Mark mark, Text tag) const {
    const bool typed = mark.pos < std::ssize(text_) && text_[mark.pos] == '!';
    if (tag.starts_with('!') && (tag.size() > 1 || typed))
      fail(mark, fmt::format("YAML takes '{}' for a tag", tag), "put the value in quotes");
  }

  void count(Mark mark, Size size) {
    total_ = {total_.values + size.values, total_.bytes + size.bytes};
    if (total_.values <= kMaxYamlValues && total_.bytes <= kMaxYamlTextBytes) return;
    fail(mark,
         fmt::format("it is past the limit of {} values or {} MiB, with aliases written out",
                     kMaxYamlValues, kMaxYamlTextBytes >> 20),
         "repeat less; one pattern with a * can stand for many lines");
  }

  void open(Mark mark, Text tag, Anchor anchor) {
    refuse_tag(mark, tag);
    if (open_.size() > kMaxYamlDepth) {
      fail(mark, fmt::format("it nests deeper than the limit of {}", kMaxYamlDepth),
           "check its brackets and its indentation");
    }
    open_.emplace_back(anchor, total_);
    count(mark, {1, 0});
  }

  void close() {
    const auto [anchor, before] = open_.back();
    anchored_[anchor] = {total_.values - before.values, total_.bytes - before.bytes};
    open_.pop_back();
  }

  const YamlFile& file_;
  const std::string& text_;
  Size total_;
  std::vector<std::pair<Anchor, Size>> open_;  ///< Each open list or map, and the total before it.
  std::map<Anchor, Size> anchored_;            ///< The size of each finished node.
  int document_start_ = -1;
};

}  // namespace

YAML::Node YamlFile::load(const std::string& bytes) const {
  if (std::ssize(bytes) > kMaxYamlBytes) {
    fail(last_line(bytes.substr(0, kMaxYamlBytes)),
         fmt::format("the file goes on past the limit of {} MiB", kMaxYamlBytes >> 20),
         "check that it is the right file; one pattern with a * can stand for many lines");
  }
  const std::string text = normalized(*this, bytes);
  // The byte order mark keeps yaml-cpp from guessing at the encoding.
  std::istringstream stream(fmt::format("\uFEFF{}{}\n", text, kSentinel));
  try {
    YamlValidator validator(*this, text);
    for (YAML::Parser parser(stream); parser.HandleNextDocument(validator);) {
    }
    YAML::Node root;
    for (const YAML::Node& document : YAML::LoadAll(stream.str())) {
      if (document.IsNull()) continue;
      if (!root.IsNull())
        fail(document.Mark().line + 1, "a second document starts", "join the two");
      root.reset(document);
    }
    return root;
  } catch (const YAML::Exception& failure) {
    fail(std::max(std::min(failure.mark.line + 1, last_line(text) - 1), 1), failure.msg,
         "line up the keys of a map, leave a space after each one's colon, and put a value in "
         "quotes if it starts with * or a quote, or holds a colon");
  }
}

}  // namespace ttrace
