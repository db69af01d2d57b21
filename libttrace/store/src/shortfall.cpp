#include "ttrace/shortfall.h"

#include <fmt/format.h>

#include <fstream>
#include <set>
#include <sstream>

#include "ttrace/trace.h"

namespace ttrace {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kMarkPrefix = "incomplete-rank";
constexpr std::size_t kMostMarkBytes = 2000;

std::vector<std::string> lines_of_mark(const fs::path& mark) {
  if (std::error_code ignored; !fs::is_regular_file(fs::symlink_status(mark, ignored))) return {};
  std::string text(kMostMarkBytes, '\0');
  std::ifstream file(mark, std::ios::binary);
  file.read(text.data(), std::ssize(text));
  text.resize(static_cast<std::size_t>(file.gcount()));
  std::vector<std::string> lines;
  std::istringstream stream(text);
  for (std::string line; std::getline(stream, line);) lines.push_back(line);
  return lines;
}

}  // namespace

std::optional<Steps> asked_steps(const Trace& trace) {
  if (const auto& run = trace.run()) return run->steps;
  for (const int step : trace.steps()) {
    const fs::path path = step_path(trace.folder(), step, 0);
    if (std::error_code ignored; !fs::exists(path, ignored)) continue;
    const std::string steps = TraceFile(path).header().fact("steps");
    return steps.empty() ? std::nullopt : std::optional(parse_steps(steps));
  }
  return std::nullopt;
}

fs::path new_incomplete_mark(const fs::path& folder, int rank) {
  return folder / fmt::format("{}{}-{}.txt", kMarkPrefix, rank, new_run_id());
}

bool is_incomplete_mark(std::string_view name) {
  return name.starts_with(kMarkPrefix) && name.ends_with(".txt");
}

std::optional<Problem> marked_incomplete(const fs::path& folder) {
  std::set<fs::path> marks;
  std::error_code ignored;
  for (const auto& entry : fs::directory_iterator(folder, ignored)) {
    if (is_incomplete_mark(entry.path().filename().string())) marks.insert(entry.path());
  }
  if (marks.empty()) return std::nullopt;
  return Problem{
      fmt::format("{} is marked as incomplete, by {}", folder.string(),
                  marks.begin()->filename().string()),
      lines_of_mark(*marks.begin()),
      "let the job finish the steps that it traces, or record anew in another folder; if "
      "another job left the mark, remove that file"};
}

}  // namespace ttrace
