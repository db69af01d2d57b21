#include "yaml_text.h"

#include <fmt/format.h>
#include <iconv.h>

#include <algorithm>
#include <memory>
#include <sstream>

#include "ttrace/limits.h"

namespace ttrace {
namespace {

constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
constexpr std::string_view kNoBreakSpace = "\xC2\xA0";
constexpr const char* kSaveAsUtf8 = "save the file as UTF-8 text";

/// Converts as far as the text is valid, and says whether all of it was.
bool to_utf8(std::string text, const char* encoding, std::string& result) {
  iconv_t opened = iconv_open("UTF-8", encoding);
  if (reinterpret_cast<std::intptr_t>(opened) == -1) return false;
  const std::unique_ptr<void, int (*)(iconv_t)> converter(opened, iconv_close);
  result.resize(2 * text.size());
  char* in = text.data();
  char* out = result.data();
  std::size_t in_left = text.size();
  std::size_t out_left = result.size();
  iconv(converter.get(), &in, &in_left, &out, &out_left);
  result.resize(result.size() - out_left);
  return in_left == 0;
}

/// Windows saves "Unicode" as UTF-16, and so does PowerShell's `>`.
std::string decoded(const YamlFile& file, const std::string& bytes) {
  if (bytes.size() < 2) return bytes;
  const bool big = bytes.starts_with("\xFE\xFF") || bytes[0] == 0;
  if (!big && !bytes.starts_with("\xFF\xFE") && bytes[1] != 0) return bytes;
  std::string text;
  if (!to_utf8(bytes, big ? "UTF-16BE" : "UTF-16LE", text)) {
    file.fail(static_cast<int>(std::ranges::count(text, '\n')) + 1, "it is broken UTF-16",
              kSaveAsUtf8);
  }
  return text;
}

std::string with_plain_blanks(std::string_view text) {
  std::string result;
  while (!text.empty()) {
    std::size_t taken = 1;
    if (text.starts_with(kByteOrderMark) && (result.empty() || result.ends_with('\n'))) {
      taken = kByteOrderMark.size();  // Files that were joined have one each.
    } else if (text.starts_with(kNoBreakSpace)) {
      taken = kNoBreakSpace.size();  // As in text that is copied from a web page.
      result += ' ';
    } else if (!text.starts_with("\r\n") && !text.starts_with("\r\r\n")) {
      result += text.front() == '\r' ? '\n' : text.front();
    }
    text.remove_prefix(taken);
  }
  return result;
}

bool is_control(char letter) { return static_cast<unsigned char>(letter) < ' ' && letter != '\t'; }

}  // namespace

std::string plain_yaml(const YamlFile& file, const std::string& bytes) {
  if (std::ssize(bytes) > kLargestYaml) {
    file.fail(static_cast<int>(std::count(bytes.begin(), bytes.begin() + kLargestYaml, '\n')) + 1,
              fmt::format("the file goes on past the limit of {} MiB", kLargestYaml >> 20),
              "check that it is the right file; one pattern with a * can stand for many lines");
  }
  std::string result;
  std::istringstream lines(with_plain_blanks(decoded(file, bytes)));
  int number = 0;
  for (std::string line; std::getline(lines, line); result += line + "\n") {
    ++number;
    const auto first = line.find_first_not_of(" \t");
    if (const auto found = std::ranges::find_if(line, is_control); found != line.end()) {
      file.fail(number, fmt::format("it holds the control character {:#04x}", int{*found}),
                kSaveAsUtf8);
    } else if (first == std::string::npos) {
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

void check_spelling(const YamlFile& file, int line, std::string_view text, bool quoted) {
  if (std::ranges::all_of(text, [](char letter) { return letter > 0 && letter < 0x7F; })) return;
  if (std::string valid; !to_utf8(std::string(text), "UTF-8", valid))
    file.fail(line, "it has a letter in another encoding than UTF-8", kSaveAsUtf8);
  for (const auto hidden :
       {std::string_view("\0", 1), std::string_view("\u200B"), kByteOrderMark}) {
    if (text.find(hidden) != std::string::npos)
      file.fail(line, "it holds an invisible character", "type the line again");
  }
  for (const std::string_view quote : {"\u2018", "\u2019", "\u201C", "\u201D", "\u201E"}) {
    if (!quoted && text.starts_with(quote))
      file.fail(line, fmt::format("{} is a typographic quote", quote), "write ' or \" instead");
  }
}

}  // namespace ttrace
