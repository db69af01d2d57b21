#include "ttrace/inventory.h"

#include <fmt/format.h>

#include <algorithm>

#include "graph/assembly.h"
#include "inspect/value_summary.h"
#include "trace_input.h"
#include "ttrace/compare.h"
#include "ttrace/suggest.h"

namespace ttrace {
namespace {

std::string declared_layout(const Tensor& tensor, const Rules& rules) {
  if (const auto why = tensor.missing(); !why.empty()) return "not captured: " + why;
  if (const auto rule = rules.layout(tensor.id)) return to_string(*rule) + " (rule)";
  std::string text;
  const RecordView& record = *tensor.shards.front().record;
  for (const auto& [at, split] : record.layout)
    text += to_string(split) + " over " + at.axis + " (declared), ";
  if (record.flat) text += "flat ranges (declared), ";
  if (!text.empty()) return text.substr(0, text.size() - 2);
  return count_positions(free_positions(tensor.shards)) == 1 ? "whole" : "to be inferred";
}

/// A pattern that would have selected something, and is close to the one that did not.
std::optional<std::string> better_pattern(const std::string& pattern, const RunGraph& graph) {
  std::set<std::string> names;
  for (const Tensor* tensor : graph.tensors()) {
    const std::string full = to_string(tensor->id);
    const std::string role(to_string(tensor->id.role));
    names.insert({full, full.substr(0, full.rfind(':')), tensor->id.module, "*:" + role});
    if (selects("*." + pattern, tensor->id)) return "*." + pattern;
  }
  for (const std::string& name : std::set(names)) {
    for (auto dot = name.find('.'); dot != std::string::npos; dot = name.find('.', dot + 1))
      names.insert("*" + name.substr(dot));
  }
  return closest_name(pattern, {names.begin(), names.end()});
}

void list_step(const RunGraph& graph, const InventoryOptions& options, Inventory& inventory) {
  auto tensors = graph.tensors();
  if (!options.pattern.empty())
    std::erase_if(tensors, [&](const Tensor* t) { return !selects(options.pattern, t->id); });
  const bool with_values = options.statistics || tensors.size() == 1;
  for (const TraceFile& file : graph.files()) {
    if (with_values) file.verify();
    inventory.bytes += std::filesystem::file_size(file.path());
  }
  inventory.steps.push_back(graph.step());
  inventory.ranks = static_cast<int>(graph.files().size());
  inventory.command = graph.info().command;
  inventory.versions = graph.info().versions;
  for (const Tensor* tensor : tensors) {
    inventory.items.push_back({tensor->id, tensor->dtype(), tensor->shard_shape(),
                               static_cast<int>(tensor->shards.size()),
                               declared_layout(*tensor, options.rules), tensor->is_sketched()});
    if (with_values) summarize_values(graph, *tensor, inventory.items.back());
  }
}

}  // namespace

Inventory take_inventory(const std::filesystem::path& trace, const InventoryOptions& options) {
  const Trace opened(trace);
  Inventory inventory;
  if (const auto calibration = Calibration::load(trace))
    inventory.calibration_runs = calibration->runs();
  for (const int step : steps_among(opened, options.steps, trace.string())) {
    try {
      list_step(RunGraph(opened.open(step), nullptr, options.rules), options, inventory);
    } catch (const Error& error) {
      inventory.unreadable.push_back(error.problem());
    }
  }
  if (!inventory.steps.empty() && inventory.items.empty() && !options.pattern.empty()) {
    const auto better = better_pattern(
        options.pattern, RunGraph(opened.open(inventory.steps.front()), nullptr, options.rules));
    throw Error(fmt::format("no tensor of {} matches '{}'", trace.string(), options.pattern), {},
                better
                    ? fmt::format("did you mean '{}'?", *better)
                    : "a pattern must match a whole name or module, as '*.mlp' or '*:gradient' do");
  }
  if (options.reference) {
    Report report = compare(*options.reference, trace, {.rules = options.rules});
    if (report.compared.empty() && report.problem) inventory.incomparable = report;
    std::map<TensorId, std::string> inferred;
    for (ComparedTensor& tensor : report.compared) inferred[tensor.id] = std::move(tensor.layout);
    for (auto& item : inventory.items) {
      if (inferred.contains(item.id)) item.layout = inferred[item.id];
    }
  }
  return inventory;
}

}  // namespace ttrace
