#pragma once

#include "budget.h"
#include "job.h"
#include "ttrace/compare.h"

namespace ttrace {

struct Recording {
  std::vector<std::string> command;
  std::filesystem::path folder;
  std::optional<std::filesystem::path> log;
  Run run;  ///< `record` fills in its id, its command and where its weights come from.
  std::optional<std::filesystem::path> weights_from;
  Rules rules;
  bool overwrite = false;
  Duration timeout = kNoLimit;
  Budget* budget = nullptr;  ///< Not owned. Every job of the recording is charged to it.
};

/// Builds the capture code for the user's torch if need be, so that no rank has to.
void prepare_capture();

/// Runs the command with tracing on. Throws `Error` unless it leaves a whole trace.
void record(const Recording& recording);

[[nodiscard]] int last_step(const std::filesystem::path& trace);

/// A recording of the same command in the folder "<its own>-<suffix>", as far as its last step.
[[nodiscard]] Recording sequel(const Recording& recording, const std::string& suffix);

}  // namespace ttrace
