#include <cmath>

#include "verdict/exemptions.h"

namespace ttrace {

std::vector<Exemption> explained_by_ties(const TensorResults& results) {
  if (results.first_tie == nullptr) return {};
  // A token that is routed elsewhere changes wholly, and the others hardly.
  const double reach = 0.1 + (4 * std::sqrt(results.tied_share));
  const auto is_gross = [&](const TensorResult& result) {
    const Statistics& s = result.statistics();
    return is_floating(result.tensor().dtype()) && result.phase != Phase::optimizer &&
           (s.non_finite > 0 || (s.error > reach && s.effective_rows >= 8));
  };
  // One expert may have had few tokens, so only most of them together are evidence.
  std::map<std::string, int> majority;
  for (const TensorResult& result : results.all) {
    if (result.comparison) majority[kind_of(to_string(result.id()))] += is_gross(result) ? 1 : -1;
  }
  std::vector<Exemption> exempt;
  for (const TensorResult& result : std::span(results.all).subspan(results.first_tie->index())) {
    if (result.status != Status::failed && !(result.of_expert && result.status == Status::missing))
      continue;
    const bool is_fault = result.comparison && is_gross(result) &&
                          (!result.of_expert || (!is_activation(result.id().role) &&
                                                 majority[kind_of(to_string(result.id()))] > 0));
    if (!is_fault) exempt.push_back({result.index(), Status::inconclusive, Evidence{"after-tie"}});
  }
  return exempt;
}

Evidence tie_evidence(const TensorResults& results, std::size_t count) {
  const RunGraph& reference = *results.reference;
  const TensorResult& tie = *results.first_tie;
  return Evidence{"routing-ties",
                  {{"step", reference.step()},
                   {"module", reference.module_of(reference.producer_of(tie.tensor()))},
                   {"differing", tie.statistics().differing_rows},
                   {"rows", tie.statistics().rows},
                   {"count", count}}};
}

}  // namespace ttrace
