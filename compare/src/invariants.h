#pragma once

#include "checks/check.h"

namespace ttrace {

/// When the invariants of one run are tested: in the order in which a fault spreads.
struct InvariantTurn {
  Turn turn;
  Invariant invariant;
  /// What becomes of it in a comparison, where the other run vouches for most things.
  enum class InComparison : std::uint8_t { skipped, note, finding } in_comparison;
};

[[nodiscard]] std::span<const InvariantTurn> invariant_turns();

/// For two runs that agree: what both of them, or the reference, have wrong.
[[nodiscard]] CheckResult test_invariants_of_both(const CheckInput& in);

}  // namespace ttrace
