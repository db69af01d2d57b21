#include "ttrace/missing_steps.h"

#include <fmt/format.h>

#include <fstream>
#include <set>
#include <sstream>

#include "ttrace/trace.h"

namespace ttrace {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kMarkerPrefix = "incomplete-rank";
constexpr std::size_t kMaxMarkerBytes = 2000;

std::vector<std::string> read_marker(const fs::path& marker) {
  if (std::error_code ignored; !fs::is_regular_file(fs::symlink_status(marker, ignored))) return {};
  std::string text(kMaxMarkerBytes, '\0');
  text.resize(std::ifstream(marker, std::ios::binary).read(text.data(), kMaxMarkerBytes).gcount());
  std::vector<std::string> lines;
  std::istringstream stream(text);
  for (std::string line; std::getline(stream, line);) lines.push_back(line);
  return lines;
}

}  // namespace

std::optional<Steps> requested_steps(const Trace& trace) {
  if (const auto& run = trace.run()) return run->steps;
  for (const int step : trace.steps()) {
    const fs::path path = step_path(trace.folder(), step, 0);
    if (std::error_code ignored; !fs::exists(path, ignored)) continue;
    const std::string steps = TraceFile(path).header().fact("steps");
    return steps.empty() ? std::nullopt : std::optional(parse_steps(steps));
  }
  return std::nullopt;
}

fs::path new_incomplete_marker(const fs::path& folder, int rank) {
  return folder / fmt::format("{}{}-{}.txt", kMarkerPrefix, rank, new_run_id());
}

bool is_incomplete_marker(std::string_view name) {
  return name.starts_with(kMarkerPrefix) && name.ends_with(".txt");
}

std::optional<Problem> incomplete_marker_problem(const fs::path& folder) {
  std::set<fs::path> markers;
  std::error_code ignored;
  for (const auto& entry : fs::directory_iterator(folder, ignored)) {
    if (is_incomplete_marker(entry.path().filename().string())) markers.insert(entry.path());
  }
  if (markers.empty()) return std::nullopt;
  return Problem{
      fmt::format("{} is marked as incomplete, by {}", folder.string(),
                  markers.begin()->filename().string()),
      read_marker(*markers.begin()),
      "let the job finish the steps that it traces, or record anew in another folder; if "
      "another job left the mark, remove that file"};
}

}  // namespace ttrace
