#pragma once

#include "ttrace/alter.h"
#include "ttrace/call_log.h"
#include "ttrace/op_observer.h"

namespace ttrace {

/// The innermost line of the user's code on this thread, as "file:line". It may take the GIL.
using SourceLine = std::function<std::string()>;

/// What the taps of one step share. All that it refers to outlives them.
struct StepState {
  int step = 0;
  CallLog& log;
  Collector* collector = nullptr;  ///< Null in a step that is not stored.
  const Alterations& alterations;
  const Unwrap& unwrap;
  const SourceLine& source_line;

  [[nodiscard]] Record record_of(const CallLog::Entry& entry, Role role, std::string path) const {
    const Call& call = entry.call;
    return {.id = {step, call.module, call.index, role, std::move(path), call.recomputed},
            .call_row = entry.row};
  }
};

}  // namespace ttrace
