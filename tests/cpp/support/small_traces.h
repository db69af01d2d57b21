#pragma once

#include <filesystem>

#include "sharding_oracle.h"
#include "ttrace/held_step.h"
#include "ttrace/render.h"

namespace ttrace::test {

struct Recorded {
  Record record;
  std::vector<double> numbers;
};

/// What each rank recorded of a model that calls one module, "layer", in each microbatch.
using Ranks = std::vector<std::vector<Recorded>>;

[[nodiscard]] Recorded of_model(Role role, const Dense& tensor, int microbatch = 0);
[[nodiscard]] Recorded of_layer(Role role, const Dense& tensor, int microbatch = 0);

/// A run in which the layer's tensors of the given roles are sharded alike, and all else is whole.
[[nodiscard]] Ranks sharded_run(int seed, const Sharding& sharding, const std::vector<Role>& roles,
                                bool declared);

[[nodiscard]] HeldStep held_step(const Ranks& ranks, int rank);
void write_trace(const std::filesystem::path& folder, const Ranks& ranks,
                 const std::string& run_id = "run");

[[nodiscard]] std::string summary_of(const Report& report);

}  // namespace ttrace::test
