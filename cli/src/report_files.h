#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "ttrace/gate_report.h"

namespace ttrace {

/// Where the reports go. An empty path is one that nobody asked for. All methods throw `Error`.
struct ReportFiles {
  std::string json;
  std::string junit;
  std::string markdown;
  std::string html;

  /// Replaces each file with a report that ttrace did not finish. So whatever happens, none holds
  /// an earlier run's verdict, and a path that cannot be written shows before any job starts.
  /// Refuses a path that is one of `inputs`, which are the files and traces that the command reads.
  void write_placeholders(bool of_gate, const std::vector<std::filesystem::path>& inputs) const;

  /// Those that are empty or hold a report. After a usage error, any other path may be a mistake.
  [[nodiscard]] ReportFiles safe_to_replace() const;

  /// Writes all that can be written before it throws.
  void save(const Report& report) const;
  void save(const GateReport& report) const;
};

}  // namespace ttrace
