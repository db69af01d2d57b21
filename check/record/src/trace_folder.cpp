#include "trace_folder.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <regex>

#include "ttrace/calibration.h"
#include "ttrace/error.h"
#include "ttrace/missing_steps.h"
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

/// Why the file may be the user's, or nothing if its name or its content shows it to be ttrace's.
std::optional<std::string> why_foreign(const fs::path& file) {
  static const std::regex kMarkerName(R"(incomplete-rank\d+-[0-9a-f]{16}\.txt)");
  const std::string name = file.filename().string();
  std::error_code ignored;
  if (fs::is_directory(file, ignored)) return "it is a folder";
  if (is_incomplete_marker(name)) {
    if (std::regex_match(name, kMarkerName)) return std::nullopt;
    return "its name would mark the trace as incomplete";
  }
  // An empty file has nothing to lose, and an unfinished one cannot be parsed.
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

std::vector<fs::path> trace_files(const fs::path& folder) {
  std::vector<fs::path> files;
  std::error_code ignored;
  for (const auto& entry : fs::directory_iterator(folder, ignored)) {
    if (is_trace_file(entry.path().filename().string())) files.push_back(entry.path());
  }
  std::ranges::sort(files);
  // If one file is intact, all step files count as ours, so that a damaged trace can be replaced.
  const bool is_trace = std::ranges::any_of(files, [&](const fs::path& file) {
    const std::string name = file.filename().string();
    return (name == kRunFile || (name.starts_with("step") && name.ends_with(".h5"))) &&
           !fs::is_empty(file, ignored) && !why_foreign(file);
  });
  for (const fs::path& file : files) {
    const bool trusted =
        is_trace && !fs::is_directory(file, ignored) &&
        (file.filename().string().starts_with("step") || file.extension() == ".part");
    if (const auto why = trusted ? std::nullopt : why_foreign(file)) {
      throw Error(
          fmt::format("{} is in the way, and ttrace removes only its own files", file.string()),
          {*why}, "move that file away, or use another folder");
    }
  }
  return files;
}

void remove_trace_files(const fs::path& folder) {
  for (const fs::path& file : trace_files(folder)) fs::remove(file);
}

Cleanup::~Cleanup() {
  try {
    action_();
  } catch (const std::exception&) {
    return;
  }
}

Cleanup lock_folder(const fs::path& folder) {
  std::error_code error;
  fs::create_directories(folder, error);
  if (error) {
    throw Error(fmt::format("cannot create the folder {}", folder.string()), {error.message()},
                "choose another one");
  }
  const int descriptor = ::open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (::flock(descriptor, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    ::close(descriptor);
    throw Error(fmt::format("another job is being recorded into {}", folder.string()), {},
                "give each job a folder of its own");
  }
  return Cleanup([descriptor] {
    ::flock(descriptor, LOCK_UN);  // A forked process may share the descriptor, and outlive us.
    ::close(descriptor);
  });
}

bool has_steps(const fs::path& folder) {
  return std::ranges::any_of(fs::directory_iterator(folder), [](const fs::directory_entry& entry) {
    const std::string name = entry.path().filename().string();
    return is_trace_file(name) && name.starts_with("step");
  });
}

void clear_folder(const fs::path& folder, bool overwrite) {
  const auto files = trace_files(folder);
  if (!overwrite && !files.empty() && (has_steps(folder) || !read_run(folder))) {
    throw Error(fmt::format("{} already holds a trace{}", folder.string(),
                            has_steps(folder) ? "" : "'s files"),
                {}, "record into a new folder, or pass --overwrite");
  }
  for (const fs::path& file : files) fs::remove(file);
}

}  // namespace ttrace
