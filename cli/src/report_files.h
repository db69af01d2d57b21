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
  void begin(bool of_gate, const std::vector<std::filesystem::path>& inputs) const;

  /// Those that hold nothing, or a report. In a faulty call, any other may be there by mistake.
  [[nodiscard]] ReportFiles expendable() const;

  /// Writes all that can be written before it throws.
  void save(const Report& report) const;
  void save(const GateReport& report) const;
};

}  // namespace ttrace
