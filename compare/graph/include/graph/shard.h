#pragma once

#include <array>
#include <memory>

#include "graph/held_values.h"
#include "ttrace/error.h"
#include "ttrace/sketch.h"
#include "ttrace/trace_file.h"

namespace ttrace {

/// Values that were computed from stored ones, with the record that describes them.
struct DerivedValues {
  Shape shape;
  Layout layout;
  Slice range;
  std::vector<std::byte> bytes;
  std::optional<double> scale;
  std::optional<RecordView> record;
};

/// What one rank stored of a tensor in one microbatch.
struct Shard {
  const RecordView* record = nullptr;
  const TraceFile* file = nullptr;
  HeldValues* held = nullptr;  ///< In the live check, where the file has no values.
  int rank = 0;
  int stage = 0;
  /// The rank's index within its pipeline stage. A microbatch keeps it from stage to stage.
  int stage_rank = 0;
  int microbatch = 0;
  /// For an update: the first moment, or else the gradient, and the second moment on the same rank.
  std::array<const Shard*, 2> moments = {};
  std::shared_ptr<const DerivedValues> derived;  ///< If set, its values are not in `file`.

  /// Its `kept_elements`. In the live check this is a collective, so every rank must call it, and
  /// the values last until the next `measure`.
  [[nodiscard]] Values values() const {
    if (!file->has_values()) held->share(*record);
    return local_values();
  }
  /// The same, from an index of the flattened shard on. Only a range of it may be stored.
  /// Throws `Error` for a sketch.
  [[nodiscard]] Values at(std::int64_t index) const {
    if (record->sketch) {
      throw Error(to_string(record->id) + " is stored as a sketch", {},
                  "record it with --whole MODULE, or without --sketch");
    }
    return values().at(index - record->range.begin);
  }
  /// A collective, as `values` is.
  [[nodiscard]] Sketch sketch() const { return {record->sketch_extent(), values().data}; }
  /// For a process that is known to have the values. Thread-safe, and no collective.
  [[nodiscard]] Values local_values() const {
    if (derived) return {derived->bytes.data(), record->dtype};
    return file->has_values() ? file->values(*record) : Values{held->find(*record), record->dtype};
  }
};

}  // namespace ttrace
