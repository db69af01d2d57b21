#include "ttrace/own_files.h"

#include <fmt/format.h>

#include <algorithm>
#include <fstream>
#include <regex>

#include "ttrace/calibration.h"
#include "ttrace/error.h"
#include "ttrace/shortfall.h"
#include "ttrace/trace.h"

namespace ttrace {
namespace {

namespace fs = std::filesystem;

bool begins_as_hdf5(const fs::path& file) {
  std::string start(4, '\0');
  std::error_code ignored;
  if (fs::is_regular_file(file, ignored)) std::ifstream(file).read(start.data(), std::ssize(start));
  return start == "\x89HDF";
}

/// Why the file, taken alone, is not known to be ttrace's.
std::optional<std::string> doubt_about(const fs::path& file) {
  static const std::regex kWholeMarkName(R"(incomplete-rank\d+-[0-9a-f]{16}\.txt)");
  const std::string name = file.filename().string();
  std::error_code ignored;
  if (fs::is_directory(file, ignored)) return "it is a folder";
  if (is_incomplete_mark(name)) {
    if (std::regex_match(name, kWholeMarkName)) return std::nullopt;
    return "its name would mark the trace as incomplete";
  }
  // An unfinished file has little content to go by, and an empty one none to lose.
  if (fs::file_size(file, ignored) == 0 ||
      (name.ends_with(".part") && (name.starts_with("step") || begins_as_hdf5(file)))) {
    return std::nullopt;
  }
  try {
    if (name == kRunFile) {
      std::ignore = read_run(file.parent_path());
    } else if (name == kCalibrationFile) {
      std::ignore = Calibration::load(file.parent_path(), Calibration::Mode::plain);
    } else if (name == kIsolatedCalibrationFile) {
      std::ignore = Calibration::load(file.parent_path(), Calibration::Mode::isolated);
    } else {
      std::ignore = TraceFile(file);
    }
  } catch (const Error& error) {
    const Problem& problem = error.problem();
    return "it does not read as ttrace's: " +
           (problem.evidence.empty() ? problem.summary : problem.evidence.front());
  }
  return std::nullopt;
}

}  // namespace

std::vector<fs::path> own_files(const fs::path& folder) {
  std::vector<fs::path> files;
  std::error_code ignored;
  for (const auto& entry : fs::directory_iterator(folder, ignored)) {
    if (is_trace_file(entry.path().filename().string())) files.push_back(entry.path());
  }
  std::ranges::sort(files);
  // One sound file vouches for a trace's steps, so that a damaged trace can be replaced.
  const bool is_trace = std::ranges::any_of(files, [&](const fs::path& file) {
    const std::string name = file.filename().string();
    return (name == kRunFile || (name.starts_with("step") && name.ends_with(".h5"))) &&
           !fs::is_empty(file, ignored) && !doubt_about(file);
  });
  for (const fs::path& file : files) {
    const bool vouched_for =
        is_trace && !fs::is_directory(file, ignored) &&
        (file.filename().string().starts_with("step") || file.extension() == ".part");
    if (const auto doubt = vouched_for ? std::nullopt : doubt_about(file)) {
      throw Error(
          fmt::format("{} is in the way, and ttrace removes only its own files", file.string()),
          {*doubt}, "move that file away, or use another folder");
    }
  }
  return files;
}

void remove_own_files(const fs::path& folder) {
  for (const fs::path& file : own_files(folder)) fs::remove(file);
}

}  // namespace ttrace
