#include "checks/check.h"
#include "data_settings.h"

namespace ttrace {

/// Each sample of the reference must reach the candidate once, and no other.
CheckResult check_samples(const CheckInput& in, Turn turn) {
  const SampleMap& samples = in.runs.samples;
  if (turn != Turn::structure || samples.complete()) return {};
  std::set<int> stage_ranks;
  for (const Sample& sample : samples.extra) {
    const auto& holders = samples.candidate.microbatches[sample.microbatch].stage_ranks;
    stage_ranks.insert(holders.begin(), holders.end());
  }
  std::set<int> ranks;
  if (const Tensor* theirs = first_input(in.candidate)) {
    for (const Shard& shard : theirs->shards) {
      if (stage_ranks.empty() || stage_ranks.contains(shard.stage_rank)) ranks.insert(shard.rank);
    }
  }
  const Tensor* input = first_input(in.reference);
  return {{{.step = in.reference.step(),
            .ranks = {ranks.begin(), ranks.end()},
            .cause = Cause::samples,
            .tensor = input != nullptr ? std::optional(input->id) : std::nullopt,
            .evidence = {Evidence{"samples-differ",
                                  {{"settings", other_data_settings(in)},
                                   {"lost", samples.lost.size()},
                                   {"total", samples.reference.samples.size()},
                                   {"repeated", samples.repeated},
                                   {"foreign", std::ssize(samples.extra) - samples.repeated}}}}}}};
}

}  // namespace ttrace
