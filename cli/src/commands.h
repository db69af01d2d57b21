#pragma once

#include <map>

#include "report_files.h"
#include "ttrace/record_trace.h"

namespace ttrace {

/// The command line as typed. Each subcommand fills in its part.
struct Arguments {
  std::string folder;
  std::string reference;
  std::string candidate;
  std::string pattern;
  std::string config;
  std::string versions;
  std::string isolate;
  std::string routing;
  std::string rules_to_write;
  std::vector<std::string> ops;
  std::vector<std::string> whole;
  std::vector<std::string> command;
  std::vector<std::string> names;
  std::vector<std::string> depends_on;
  /// The options that were given and are also keys of ttrace.yaml, by that key.
  std::map<std::string, std::string> settings;
  ReportFiles reports;
  RecordOptions record;
  int threads = 0;
  std::optional<bool> mpi;
  bool has_dashes = false;  ///< A `--` says that a command follows.
  bool no_reuse = false;
  bool no_dropout = false;
  bool keep_weights = false;
  bool overwrite = false;
  bool statistics = false;
};

/// Each returns the exit status, or throws `Error`.
[[nodiscard]] int run_record(const Arguments& arguments);
[[nodiscard]] int run_compare(const Arguments& arguments);
[[nodiscard]] int run_check(const Arguments& arguments);
[[nodiscard]] int run_audit(const Arguments& arguments);
[[nodiscard]] int run_show(const Arguments& arguments);
[[nodiscard]] int run_verify(const Arguments& arguments);

}  // namespace ttrace
