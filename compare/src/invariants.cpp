#include "invariants.h"

#include "diagnose/diagnose.h"

namespace ttrace {

std::span<const InvariantTurn> invariant_turns() {
  using enum InvariantTurn::InComparison;
  static constexpr InvariantTurn kTurns[] = {
      {Turn::fresh_weights, Invariant::carried_weights, note},
      {Turn::starting_replicas, Invariant::replicas, finding},
      {Turn::distinct_shards, Invariant::shards, note},
      {Turn::distinct_samples, Invariant::samples, note},
      {Turn::number_range, Invariant::range, skipped},  // It would read every value once more.
      {Turn::dropout_masks, Invariant::dropout, skipped},
      {Turn::recomputation, Invariant::recomputation, finding},
      {Turn::activation_replicas, Invariant::replicas, finding},
      {Turn::zero_gradients, Invariant::zero_gradients, finding},
      {Turn::gradient_replicas, Invariant::replicas, finding},
      {Turn::derivative, Invariant::derivative, skipped},
      {Turn::optimizer_replicas, Invariant::replicas, finding},
      {Turn::true_norm, Invariant::gradient_norm, skipped},
      {Turn::own_formula, Invariant::update_formula, note},
      {Turn::training, Invariant::training, note},
  };
  return kTurns;
}

CheckResult test_invariants_of_both(const CheckInput& in) {
  using enum InvariantTurn::InComparison;
  // The candidate agrees with the reference, so what the reference breaks, both do.
  const CheckInput reference{in.runs,
                             in.results,
                             in.previous,
                             in.is_first_step,
                             in.is_last_step,
                             in.isolated,
                             in.executor,
                             nullptr,
                             in.reference,
                             in.reference,
                             in.runs.samples.reference,
                             in.previous != nullptr ? &in.previous->reference : nullptr};
  CheckResult all;
  for (const auto& [turn, invariant, treatment] : invariant_turns()) {
    if (treatment == skipped) continue;
    auto findings = merge_alike(run_checks(reference, turn).findings);
    // One device has no shards or ranks to get wrong.
    if (findings.empty() && (invariant == Invariant::shards || invariant == Invariant::samples))
      findings = merge_alike(run_checks(in, turn).findings);
    for (Finding& found : findings) {
      if (treatment == finding) {
        found.evidence.push_back(Evidence{"in-reference-too"});
        all.findings.push_back(std::move(found));
      } else if (!in.runs.rules.waiver(found)) {
        all.notes.push_back(Evidence{
            "broken-invariant", {{"subject", found.subject}, {"what", found.evidence.front()}}});
      }
    }
    if (!all.findings.empty()) break;
  }
  return all;
}

}  // namespace ttrace
