#pragma once

#include "pair/correspondence.h"

namespace ttrace {

/// Where a run feeds its sequences piece by piece, as decoding with a cache does: the two runs with
/// those calls joined along the positions, and cut to the positions that both have. Nothing unless
/// more samples then pair.
[[nodiscard]] std::optional<Correspondence> join_decoding(const Correspondence& runs);

}  // namespace ttrace
