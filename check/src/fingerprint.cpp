#include "fingerprint.h"

#include <fmt/format.h>
#include <glob.h>

#include <fstream>
#include <regex>
#include <sstream>

#include "ttrace/render.h"
#include "ttrace/shell.h"
#include "ttrace/trace.h"

namespace ttrace {
namespace {

namespace fs = std::filesystem;

/// With the empty entry off the path, no file in the caller's folder can shadow a module.
constexpr const char* kListLibraries = R"(
import sys
sys.path[:] = filter(None, sys.path)
from importlib.metadata import distributions
found = {"python": sys.version.split()[0]}
for about in (distribution.metadata for distribution in distributions()):
    if about and "Name" in about:
        found.setdefault(about["Name"].lower(), about["Version"])
print(*(f"{name}=={version}" for name, version in sorted(found.items())), sep="\n")
)";

/// Skips the folders in `visited`, so that a link cannot lead in a circle.
void add_files(const fs::path& path, std::set<fs::path>& visited, std::set<fs::path>& files) {
  std::error_code error;
  if (fs::is_regular_file(path, error)) files.insert(path.lexically_normal());
  if (!fs::is_directory(path, error) || !visited.insert(fs::canonical(path)).second) return;
  const std::set<fs::path> children(fs::directory_iterator(path, error), {});
  if (error) {
    throw Error(fmt::format("cannot list {}, which the reference depends on", path.string()),
                {error.message()}, "make it readable, or leave it out of depends-on");
  }
  for (const fs::path& child : children) {
    if (child.filename() != ".git" && child.filename() != "__pycache__")
      add_files(child, visited, files);
  }
}

std::vector<std::string> expand_glob(const std::string& pattern) {
  if (std::error_code ignored; fs::exists(pattern, ignored)) return {pattern};
  glob_t found{};
  glob(pattern.c_str(), GLOB_TILDE | GLOB_BRACE, nullptr, &found);  // NOLINT(concurrency-mt-unsafe)
  std::vector<std::string> paths(found.gl_pathv, found.gl_pathv + found.gl_pathc);
  globfree(&found);
  return paths;
}

/// The files of one `depends-on` entry, without those in `runs`. "src/**/*.py" means every file
/// under src whose path ends in a match of "*.py".
std::set<fs::path> files_named(const std::string& entry, const fs::path& runs) {
  const auto stars = entry.find("**");
  std::string top = entry;
  if (stars != std::string::npos) top = entry.substr(0, entry.rfind('/', stars) + 1) + ".";
  std::set<fs::path> visited = {fs::canonical(runs)};
  std::set<fs::path> files;
  for (const std::string& path : expand_glob(top)) add_files(path, visited, files);
  if (stars == std::string::npos) return files;
  const std::string ending = "*" + entry.substr(entry.rfind("**") + 2);
  std::erase_if(files, [&](const fs::path& path) { return !matches(ending, "/" + path.string()); });
  return files;
}

std::uint64_t hash_file(const fs::path& path) {
  std::ifstream file(path, std::ios::binary);
  std::string block(1 << 16, '\0');
  std::uint64_t hash = 0;
  while (file.read(block.data(), std::ssize(block)).gcount() > 0)
    hash = checksum(std::as_bytes(std::span(block).first(static_cast<std::size_t>(file.gcount()))),
                    hash);
  if (!file.eof()) {
    throw Error(fmt::format("cannot read {}, which the reference depends on", path.string()),
                {std::generic_category().message(errno)},
                "make it readable, or leave it out of depends-on");
  }
  return hash;
}

}  // namespace

std::optional<Fingerprint> Fingerprint::take(const Gate& gate, const fs::path& folder,
                                             Launcher& launcher) {
  launcher.set_status("looking for a kept reference");
  Fingerprint result;
  result.add("the command", gate.reference.command);
  result.add("the choice of steps",
             gate.steps ? fmt::format("{}:{}", gate.steps->begin, gate.steps->end) : "");
  result.add("the choice of exact mode", gate.exact ? "on" : "off");
  result.add("the choice of sketches", std::to_string(static_cast<int>(gate.sketching)));
  result.add("ttrace's version", TTRACE_VERSION);
  const std::string& command = gate.reference.command;
  const std::regex variable(R"(\$\{?(\w{1,255}))");
  for (std::sregex_iterator at(command.begin(), command.end(), variable), end; at != end; ++at)
    result.add("the variable " + at->str(1), environment_variable(at->str(1)));
  result.add_dependencies(gate);
  if (!result.add_libraries(gate, folder / "versions.log", launcher)) return std::nullopt;
  return result;
}

void Fingerprint::add(const std::string& what, std::string_view value) {
  parts_[printable(what)] = checksum(std::as_bytes(std::span(value)));
}

void Fingerprint::add_dependencies(const Gate& gate) {
  const std::string label = "the file ";
  std::erase_if(parts_, [&](const auto& part) { return part.first.starts_with(label); });
  std::set<fs::path> files;
  for (const std::string& entry : gate.reference.depends_on) {
    auto named = files_named(entry, gate.folder);
    if (named.empty()) {
      throw Error(fmt::format("the reference depends on '{}', but that names no file", entry),
                  {"paths start from " + fs::current_path().string()},
                  "mend depends-on; several entries make a list, as in [train.py, model/]");
    }
    files.merge(named);
  }
  for (const fs::path& path : files) add(label + path.string(), std::to_string(hash_file(path)));
}

bool Fingerprint::add_libraries(const Gate& gate, const fs::path& log, Launcher& launcher) {
  const Gate::Reference& reference = gate.reference;
  Job job{.log = log, .timeout = std::min(reference.timeout, gate.total_timeout)};
  if (!reference.versions.empty()) {
    job.arguments = {"sh", "-c", reference.versions};
    if (const auto result = launcher.run(job); result.failure)
      throw Error("the reference's `versions` command " + *result.failure, result.evidence,
                  "mend that command");
    if (read_text(log).empty())
      throw Error("the reference's `versions` command printed nothing", {},
                  "let it list the libraries, as `pip freeze` does");
    add("the output of `versions`", read_text(log));
    return true;
  }
  const std::string python = environment_variable("TTRACE_PYTHON");
  job.arguments = {"env",         python.empty() ? "python3" : python, "-W", "ignore", "-c",
                   kListLibraries};
  if (launcher.run(job).failure) {
    launcher.print(
        fmt::format("cannot list the libraries (see {}), so no reference is reused or kept; give "
                    "a `versions` command",
                    log.string()));
    return false;
  }
  listing_ = read_text(log);
  std::istringstream lines(listing_);
  for (std::string line; std::getline(lines, line);)
    add("the library " + line.substr(0, line.find("==")), line);
  return true;
}

std::string Fingerprint::text() const {
  std::string lines;
  for (const auto& [what, hash] : parts_) lines += fmt::format("{:016x} {}\n", hash, what);
  return lines;
}

std::string Fingerprint::change_since(const std::string& earlier) const {
  auto unseen = parts_;
  std::istringstream lines(earlier);
  std::uint64_t hash = 0;
  for (std::string what; lines >> std::hex >> hash >> std::ws && std::getline(lines, what);) {
    if (!parts_.contains(what)) return what + " is gone";
    if (parts_.at(what) != hash) return what + " changed";
    unseen.erase(what);
  }
  return unseen.empty() ? "its key is damaged" : unseen.begin()->first + " is new";
}

std::optional<std::string> Fingerprint::why_stale(const Gate& gate, const fs::path& trace) const {
  try {
    Fingerprint now = *this;
    now.add_dependencies(gate);
    if (now.parts_ != parts_) return "since the check began, " + now.change_since(text());
  } catch (const Error& error) {
    return error.problem().summary;
  }
  if (listing_.empty()) return std::nullopt;
  const Trace opened(trace);
  const auto files = opened.open(opened.steps().front());
  for (const auto& [key, version] : files.front().header().facts) {
    if (key.starts_with("version:") && listing_.find("==" + version + "\n") == std::string::npos)
      return fmt::format(
          "it ran with {} {}, which ttrace's own Python lacks; give a `versions` command",
          key.substr(8), version);
  }
  return std::nullopt;
}

}  // namespace ttrace
