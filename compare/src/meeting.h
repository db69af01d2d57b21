#pragma once

#include "measure.h"
#include "ttrace/row_difference.h"

namespace ttrace {

/// A piece of each run, and the elements that they have in common.
struct Meeting {
  const Piece* reference = nullptr;
  const Piece* candidate = nullptr;
  std::size_t part = 0;  ///< The reference's assembly.
  Walk walk;
};

/// All that have something in common, in an order that depends on the alignment alone.
[[nodiscard]] std::vector<Meeting> find_meetings(const Alignment& alignment,
                                                 std::size_t reference_copy,
                                                 std::size_t candidate_copy, bool probe);

/// The shards that a meeting reads: each piece's terms, and the guides that both pieces have.
struct Sources {
  Sources(const Meeting& meeting, const MeasureOptions& options);

  std::vector<const Shard*> reference;
  std::vector<const Shard*> candidate;
  std::size_t guides = 0;  ///< How many at the end of each list are guides.
};

/// Adds the meeting's elements in a range of the reference's flattened whole to the sums of that
/// whole's rows. The calling process must have the values. Thread-safe for disjoint rows.
RunTotal compare_meeting(const Meeting& meeting, Slice window, const MeasureOptions& options,
                         std::int64_t row_length, std::span<Sums> rows, const Crew& crew);

}  // namespace ttrace
