#pragma once

#include "pair/correspondence.h"

namespace ttrace {

/// Pairs the items of the lists whose length follows the batch, if the runs batch differently.
[[nodiscard]] std::map<const Tensor*, Correspondence::ListItem> pair_list_items(
    const Correspondence& runs);

}  // namespace ttrace
