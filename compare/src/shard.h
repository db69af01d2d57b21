#pragma once

#include <array>

#include "ttrace/trace_file.h"

namespace ttrace {

class Crew;

/// One stored part of a tensor.
struct Shard {
  const Entry* record = nullptr;
  const TraceFile* file = nullptr;
  int rank = 0;
  int stage = 0;
  /// The rank's position among those of its pipeline stage. A microbatch stays in its lane.
  int lane = 0;
  int microbatch = 0;
  /// For an update: what the optimizer formed it from on the same rank. The second, if there is
  /// one, is quadratic in the gradient.
  std::array<const Shard*, 2> guides = {};

  /// All stored values, for code that every member of the crew runs. If they are in no file, this
  /// is a collective, and they last until the next `measure`.
  [[nodiscard]] Values values() const;
  /// The same from an index of the flattened shard on, of which only a range may be stored.
  [[nodiscard]] Values at(std::int64_t index) const {
    return values().at(index - record->range.begin);
  }

  /// For a task of a pass, which only a member that has the values runs, on any of its threads.
  [[nodiscard]] Values own_values(const Crew& crew) const;
};

}  // namespace ttrace
