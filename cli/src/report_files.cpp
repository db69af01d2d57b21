#include "report_files.h"

#include <fmt/format.h>

#include <algorithm>
#include <fstream>
#include <regex>

#include "console.h"
#include "ttrace/render.h"
#include "ttrace/shell.h"
#include "ttrace/trace.h"

namespace ttrace {
namespace {

namespace fs = std::filesystem;

/// Other steps of a GitHub workflow have written to this file, or will.
bool is_job_summary(const std::string& path) {
  std::error_code ignored;
  return fs::equivalent(path, environment_variable("GITHUB_STEP_SUMMARY"), ignored);
}

template <typename AnyReport>
void write_reports(const ReportFiles& files, const AnyReport& report) {
  using Render = std::string (*)(const AnyReport&);
  const std::pair<const std::string&, Render> all[] = {{files.json, to_json},
                                                       {files.junit, to_junit},
                                                       {files.markdown, to_markdown},
                                                       {files.html, to_html}};
  std::optional<Problem> failure;
  for (const auto& [path, render] : all) {
    try {
      if (path.empty()) continue;
      const std::string before = is_job_summary(path) ? read_text(path) : "";
      write_text(path, before + (before.empty() ? "" : "\n") + render(report));
    } catch (const Error& error) {
      failure = error.problem();
    }
  }
  if (failure) throw Error(*failure);
}

/// What can only be added to: a device, a pipe or a job's summary. /dev/stdout is one, wherever it
/// leads.
bool is_stream(const std::string& path) {
  std::error_code ignored;
  return is_job_summary(path) || fs::is_other(path, ignored) || path.starts_with("/dev/std") ||
         path.starts_with("/dev/fd/") || path.starts_with("/proc/");
}

bool is_part_of(const fs::path& path, const fs::path& input) {
  std::error_code ignored;
  return fs::equivalent(path, input, ignored) ||
         (is_trace_file(path.filename().string()) &&
          fs::equivalent(fs::absolute(path).parent_path(), input, ignored));
}

bool is_empty_or_report(const std::string& path) {
  static const std::regex kOpening(
      R"(\s*\{\s*("format":\s*\d+,\s*)?"verdict":\s*"(match|diverged|incomparable)\b)"
      R"(|<\?xml[^>]*>\s*<testsuites name="ttrace")"
      R"(|### ttrace: )"
      R"(|<!doctype html>[\s\S]*<title>ttrace: )");
  std::ifstream file(path, std::ios::binary);
  if (std::error_code ignored; !file) return !fs::exists(path, ignored);
  std::string head(1024, '\0');
  file.read(head.data(), std::ssize(head));
  head.resize(static_cast<std::size_t>(file.gcount()));
  return head.empty() || std::regex_search(head, kOpening, std::regex_constants::match_continuous);
}

}  // namespace

ReportFiles ReportFiles::safe_to_replace() const {
  ReportFiles files = *this;
  for (std::string* path : {&files.json, &files.junit, &files.markdown, &files.html}) {
    if (path->empty() || is_stream(*path) || is_empty_or_report(*path)) continue;
    print_message(fmt::format("{} holds no report of ttrace, so it stays as it is", *path));
    path->clear();
  }
  return files;
}

void ReportFiles::write_placeholders(bool of_gate, const std::vector<fs::path>& inputs) const {
  ReportFiles files = *this;
  std::set<fs::path> seen;
  std::optional<std::string> clash;
  for (std::string* path : {&files.json, &files.junit, &files.markdown, &files.html}) {
    if (path->empty() || is_stream(*path)) {  // A stream takes one report only.
      path->clear();
    } else if (std::ranges::any_of(
                   inputs, [&](const fs::path& input) { return is_part_of(*path, input); })) {
      clash = fmt::format("a report would replace {}, which this command reads", *path);
      path->clear();
    } else if (!seen.insert(fs::absolute(*path).lexically_normal()).second) {
      clash = fmt::format("two reports are to go to {}", *path);
    }
  }
  const Problem unfinished{"ttrace did not finish", {}, "run it again"};
  if (of_gate) {
    files.save(GateReport{.problem = unfinished});
  } else {
    files.save(Report{.problem = unfinished});
  }
  if (clash) throw Error(*clash, {}, "give each report a file of its own");
}

void ReportFiles::save(const Report& report) const { write_reports(*this, report); }
void ReportFiles::save(const GateReport& report) const { write_reports(*this, report); }

}  // namespace ttrace
