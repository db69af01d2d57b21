#include "small_traces.h"

#include "number_oracle.h"
#include "ttrace/trace.h"

namespace ttrace::test {

Recorded of_model(Role role, const Dense& tensor, int microbatch) {
  return {{.id = {.role = role}, .call_row = 2 * microbatch, .shape = tensor.shape},
          tensor.numbers};
}

Recorded of_layer(Role role, const Dense& tensor, int microbatch) {
  const bool of_call = is_activation(role);
  return {{.id = {.module = "layer", .role = role, .path = of_call ? "" : "weight"},
           .call_row = of_call ? (2 * microbatch) + 1 : -1,
           .shape = tensor.shape},
          tensor.numbers};
}

Ranks sharded_run(int seed, const Sharding& sharding, const std::vector<Role>& roles,
                  bool declared) {
  Random random(seed + 1000);
  const Dense input = random_dense(random, {2, 5});
  const Dense output = random_dense(random, {2, 7});
  Ranks ranks;
  for (const Role role : roles) {
    const auto shards = shard(random_dense(random, sharding.whole), sharding.mesh);
    ranks.resize(shards.size(), {of_model(Role::input, input), of_model(Role::output, output)});
    for (std::size_t rank = 0; rank < shards.size(); ++rank) {
      ranks[rank].push_back(of_layer(role, shards[rank].tensor));
      if (declared) ranks[rank].back().record.layout = shards[rank].layout;
    }
  }
  return ranks;
}

HeldStep held_step(const Ranks& ranks, int rank) {
  HeldStep step{{"run", 0, rank, static_cast<int>(ranks.size())}};
  for (const auto& [record, numbers] : ranks[rank]) {
    const auto bytes =
        std::make_shared<std::vector<std::byte>>(encode(record.dtype, numbers).bytes);
    step.records.emplace_back(record).checksum = values_checksum(*bytes);
    step.values.emplace_back(bytes, bytes->data());
    for (int row = static_cast<int>(step.calls.size()); row <= record.call_row; row += 2) {
      const std::int64_t clock = 2LL * row;
      step.calls.push_back({"", "Model", 0, row / 2, 0, -1, false, clock, clock + 3});
      step.calls.push_back({"layer", "Layer", 0, row / 2, 0, row, false, clock + 1, clock + 2});
    }
  }
  return step;
}

void write_trace(const std::filesystem::path& folder, const Ranks& ranks,
                 const std::string& run_id) {
  for (int rank = 0; rank < std::ssize(ranks); ++rank) {
    HeldStep step = held_step(ranks, rank);
    step.header.run_id = run_id;
    FileWriter writer(step_path(folder, 0, rank));
    for (std::size_t i = 0; i < step.records.size(); ++i)
      writer.add(step.records[i], step.values[i].get());
    writer.commit(step.header, step.calls);
  }
}

std::string summary_of(const Report& report) {
  std::string text(to_string(report.verdict));
  if (const auto problem = problem_of(report)) text += "\n" + to_string(*problem);
  for (const ComparedTensor& c : report.compared) {
    text += "\n" + to_string(c.id) + (c.matches ? " matches as " : " differs as ") + c.layout;
  }
  for (const Skip& skip : report.skipped)
    text += "\n" + to_string(skip.id) + ": " + to_text(skip.reason);
  return text;
}

}  // namespace ttrace::test
