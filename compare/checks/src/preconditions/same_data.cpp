#include "checks/check.h"
#include "data_settings.h"

namespace ttrace {

/// Runs that share no sample differ through no bug. Those that share some get a finding instead.
CheckResult check_same_data(const CheckInput& in, Turn turn) {
  const SampleMap& samples = in.runs.samples;
  if (turn != Turn::same_data || !samples.pairs.empty()) return {};
  const auto input_of = [](const RunGraph& run) {
    const Tensor* input = first_input(run);
    if (input == nullptr) return Evidence{"no-input"};
    return Evidence{"input", {{"name", input->id.path}, {"shape", input->shard_shape()}}};
  };
  return {.incomparable = Evidence{"unrelated-data",
                                   {{"step", in.reference.step()},
                                    {"settings", other_data_settings(in)},
                                    {"reference_samples", samples.lost.size()},
                                    {"candidate_samples", samples.extra.size()},
                                    {"reference_input", input_of(in.reference)},
                                    {"candidate_input", input_of(in.candidate)}}}};
}

}  // namespace ttrace
