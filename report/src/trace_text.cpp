// What `ttrace show` and `ttrace verify` say about one trace.
#include <fmt/format.h>

#include "phrases.h"
#include "table.h"
#include "ttrace/render.h"

namespace ttrace {
namespace {

using TextRow = std::vector<std::string>;

TextRow summary_row(TextRow row, const Summary& summary) {
  row.push_back(with_commas(summary.count));
  for (const double value :
       {summary.min, summary.max, summary.mean, summary.deviation, summary.norm})
    row.push_back(fmt::format("{:.5g}", value));
  row.insert(row.end(), {with_commas(summary.zeros), with_commas(summary.non_finite)});
  return row;
}

std::string dtype_text(const Inventory::Item& item) {
  return fmt::format("{}{}", to_string(item.dtype), item.sketched ? " (sketch)" : "");
}

std::string statistics_text(const Inventory::Item& item) {
  const std::string title = printable(fmt::format(
      "step {}, {}: {}, {}", item.id.step, to_string(item.id), dtype_text(item), item.layout));
  if (item.sketched) return title + "\na sketch has no statistics; record it with --whole MODULE\n";
  if (item.parts.empty()) return title + "\n";
  std::vector<TextRow> rows = {{"rank", "microbatch", "shape", "elements", "min", "max", "mean",
                                "std", "norm", "zeros", "non-finite"}};
  for (const auto& part : item.parts) {
    rows.push_back(summary_row(
        {std::to_string(part.rank), std::to_string(part.microbatch), to_string(part.shape)},
        part.summary));
    if (part.same_as) rows.back().push_back(fmt::format("same as rank {}", *part.same_as));
  }
  if (item.whole) rows.push_back(summary_row({"whole", "", ""}, *item.whole));
  return title + "\n" + as_columns(std::move(rows), ">><>>>>>>>><");
}

}  // namespace

std::string to_text(const Inventory& inventory, bool with_items) {
  std::string text =
      fmt::format("{} on {}, step {}, {:.1f} MB, {}\n",
                  counted(std::ssize(inventory.items), "tensor", "tensors"),
                  counted(inventory.ranks, "rank", "ranks"), fmt::join(inventory.steps, ", "),
                  static_cast<double>(inventory.bytes) / 1e6,
                  inventory.calibration_runs > 0 ? "calibrated" : "not calibrated");
  if (!inventory.command.empty()) text += "command: " + printable(inventory.command) + "\n";
  for (const auto& [name, version] : inventory.versions)
    text += printable(name + " " + version) + "\n";
  if (!with_items) return text;
  if (std::ranges::any_of(inventory.items, [](const auto& item) { return !item.parts.empty(); }) ||
      (!inventory.items.empty() && inventory.items.size() <= inventory.steps.size())) {
    for (const auto& item : inventory.items) text += "\n" + statistics_text(item);
    return text;
  }
  std::vector<TextRow> rows = {{"step", "tensor", "dtype", "shard shape", "shards", "layout"}};
  for (const auto& item : inventory.items) {
    rows.push_back({std::to_string(item.id.step), to_string(item.id), dtype_text(item),
                    to_string(item.shape), std::to_string(item.shards), item.layout});
  }
  return text + "\n" + as_columns(std::move(rows), "><<<><");
}

std::string to_text(const Verification& verification) {
  const bool whole = verification.problems.empty();
  std::string text =
      whole ? fmt::format("WHOLE  step {} on {}: {}, {:.1f} MB, {}\n",
                          fmt::join(verification.steps, ", "),
                          counted(verification.ranks, "rank", "ranks"),
                          counted(verification.files, "file", "files"),
                          static_cast<double>(verification.bytes) / 1e6,
                          verification.calibrated ? "calibrated" : "not calibrated")
            : fmt::format("NOT WHOLE  {}\n",
                          counted(std::ssize(verification.problems), "problem", "problems"));
  for (const Problem& problem : verification.problems) text += "\n" + to_text(problem);
  if (!whole && !verification.steps.empty())
    text += fmt::format("\nThe files of step {} are whole.\n", fmt::join(verification.steps, ", "));
  for (const Evidence& note : verification.notes) text += "note: " + to_text(note) + "\n";
  return text;
}

}  // namespace ttrace
