#include <fmt/format.h>

#include <algorithm>

#include "translate/rows.h"
#include "ttrace/compare.h"
#include "ttrace/trace.h"

namespace ttrace {

void plan_weights(const std::filesystem::path& reference, const Rules& rules,
                  const std::filesystem::path& plan) {
  const Trace trace(reference);
  if (trace.steps().front() != 0) {
    throw Error(fmt::format("{} does not hold the starting weights", reference.string()),
                {fmt::format("its first step is {}", trace.steps().front())},
                "record it from step 0");
  }
  const RunGraph graph(trace.open(0));
  for (const TraceFile& file : graph.files()) file.verify();

  Plan::Writer writer(plan);
  const Shapes shapes = weight_shapes(graph);
  const auto conversions = conversions_by_rule(rules, shapes);
  std::map<std::string, const Tensor*> by_name;
  for (const Tensor* tensor : graph.tensors()) {
    if (tensor->id.role != Role::weight || !tensor->missing().empty()) continue;
    const std::string name = join_name(tensor->id.module, tensor->id.path);
    if (tensor->is_sketched()) {
      throw Error(fmt::format("{} holds only sketches of its weights", reference.string()), {},
                  "record it with --keep-weights, or start both runs from one checkpoint");
    }
    const auto assembly = assemble(tensor->shards, {});
    if (!assembly || assembly->replica_count() > 1) {
      throw Error(fmt::format("cannot put the reference's {} together", name),
                  {"its ranks hold different values, and nothing declares how they are sharded"},
                  "take the weights from a reference on one rank");
    }
    by_name[name] = tensor;
    if (std::ranges::count(conversions, name, &Conversion::name) > 0) continue;
    const auto size = static_cast<std::int64_t>(size_of(tensor->dtype()));
    std::vector<std::byte> whole(static_cast<std::size_t>(element_count(assembly->shape) * size));
    for (const Tile& tile : assembly->tiles) {
      const Values values = tile.replicas.front().terms.front().shard.values();
      for_each_contiguous_run(tile.region, assembly->shape, [&](auto to, auto from, auto count) {
        std::copy_n(values.at(from).data, count * size, whole.begin() + (to * size));
      });
    }
    writer.add_weight(name, tensor->dtype(), assembly->shape, whole.data(),
                      rules.layout(tensor->id));
  }
  for (const Conversion& conversion : conversions) {
    const Dense made = convert(conversion, shapes, [&](const std::string& name) {
      return Dense::of(assemble(by_name.at(name)->shards, {}).value());
    });
    const Tensor& first = *by_name.at(conversion.parts.front().name);
    const DType dtype = finer(first.dtype(), DType::f32);
    writer.add_weight(conversion.name, dtype, made.shape, narrow(made.values, dtype).data(),
                      rules.layout({.role = Role::weight, .path = conversion.name}));
  }
  // A later pipeline stage may know a tied weight only by its second name.
  auto renames = rules.renames();
  for (const auto& [alias, name] : graph.info().aliases) {
    if (std::ranges::count(conversions, alias, &Conversion::name) == 0)
      renames.push_back({alias, name});
  }
  writer.commit(renames);
}

}  // namespace ttrace
