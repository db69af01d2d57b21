#include <fmt/format.h>

#include <algorithm>
#include <fstream>
#include <ranges>

#include "ttrace/launcher.h"

namespace ttrace {
namespace {

constexpr std::size_t kLogLines = 25;
constexpr const char* kTraceback = "Traceback (most recent call last):";
constexpr std::size_t kMaxLineBytes = 400;
constexpr std::streamoff kLogTailBytes = 1 << 16;

std::string as_displayed(const std::string& raw) {
  std::string line;
  for (std::size_t at = 0; at < raw.size(); ++at) {
    if (raw.compare(at, 2, "\x1b[") == 0) {
      at = std::min(raw.find_first_not_of("0123456789;?", at + 2), raw.size());
    } else if (raw[at] == '\r') {
      if (raw.find_first_not_of('\r', at) != std::string::npos) line.clear();  // A progress bar.
    } else {
      line += raw[at] == '\t' ? ' ' : raw[at];
    }
  }
  line.erase(line.find_last_not_of(' ') + 1);
  return line.size() > kMaxLineBytes ? line.substr(0, kMaxLineBytes) + "..." : line;
}

/// The exception and its innermost frame. Its lines may all start with a rank's prefix.
std::vector<std::string> first_exception(const std::filesystem::path& log) {
  std::ifstream file(log);
  std::string line;
  auto start = std::string::npos;
  while (start == std::string::npos && std::getline(file, line))
    start = (line = as_displayed(line)).find(kTraceback);
  const std::string rank = line.substr(0, start);
  std::string frame;
  while (std::getline(file, line)) {
    line = as_displayed(line);
    if (!line.starts_with(rank) || line.size() == rank.size()) continue;
    if (line.compare(rank.size(), 7, "  File ") == 0) frame = line;
    if (line.find("errors.ChildFailedError") != std::string::npos) break;
    if (line[rank.size()] != ' ' && !frame.empty()) return {frame, line};
  }
  return {};
}

/// torchrun ends a log with a long traceback of its own, which says only that a rank has failed.
void drop_torchrun_traceback(std::vector<std::string>& lines) {
  const auto mentions = [](const char* words) {
    return [words](const std::string& line) { return line.find(words) != std::string::npos; };
  };
  const auto newest_first = lines | std::views::reverse;
  const auto error = std::ranges::find_if(newest_first, mentions("errors.ChildFailedError"));
  const auto start = std::find_if(error, newest_first.end(), mentions(kTraceback));
  if (start != newest_first.end() && std::next(start) != newest_first.end())
    lines.erase(std::prev(start.base()), lines.end());
}

}  // namespace

std::vector<std::string> last_lines(const std::filesystem::path& log) {
  std::ifstream file(log, std::ios::ate);
  file.seekg(std::max<std::streamoff>(0, file.tellg() - kLogTailBytes));
  std::vector<std::string> lines;
  for (std::string raw; std::getline(file, raw);) {
    if (auto line = as_displayed(raw); !line.empty()) lines.push_back(std::move(line));
  }
  return lines;
}

std::vector<std::string> log_evidence(const std::filesystem::path& log) {
  auto end = last_lines(log);
  drop_torchrun_traceback(end);
  if (end.size() > kLogLines) end.erase(end.begin(), end.end() - kLogLines);
  if (end.empty()) return {fmt::format("{} is empty", log.string())};
  std::vector<std::string> evidence;
  const auto add = [&](const std::string& title, const std::vector<std::string>& lines) {
    evidence.push_back(title);
    for (const auto& line : lines) evidence.push_back("| " + line);
  };
  const auto exception = first_exception(log);
  if (!exception.empty() && std::ranges::count(end, exception.back()) == 0)
    add("the first exception in its log:", exception);
  add(fmt::format("the end of {}:", log.string()), end);
  return evidence;
}

}  // namespace ttrace
