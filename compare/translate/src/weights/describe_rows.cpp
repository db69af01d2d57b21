#include <algorithm>
#include <numeric>

#include "weights/weights.h"

namespace ttrace {
namespace {

struct RowRun {
  FoundRow first;
  std::int64_t size = 0;
  std::int64_t interleave = 0;

  [[nodiscard]] FoundRow at(std::int64_t place) const {
    return {first.weight, first.transposed, first.row + interleaved_row(place, interleave)};
  }
  [[nodiscard]] bool goes_on_in(const RowRun& next) const {
    return next.interleave == interleave && next.first == at(size);
  }
};

/// How many of the rows follow this order from their first on, in whole heads.
RowRun run_from(std::span<const FoundRow> rows, std::int64_t interleave) {
  RowRun run{rows.front(), 0, interleave};
  while (run.size < std::ssize(rows) && rows[run.size] == run.at(run.size)) ++run.size;
  if (interleave != 0) run.size -= run.size % interleave;
  return run;
}

RowRun longest_run(std::span<const FoundRow> rows) {
  RowRun best = run_from(rows, 0);
  if (best.size > 1 || rows.size() < 4) return best;
  // An interleaved head's second row is half a head on. In the other order, its row 1 comes then.
  const auto second = std::ranges::find(rows, best.at(1)) - rows.begin();
  for (const auto interleave :
       {2 * std::max<std::int64_t>(rows[1].row - rows[0].row, 1), -2 * second}) {
    if (const RowRun run = run_from(rows, interleave); run.size > best.size) best = run;
  }
  return best;
}

/// Joins the runs that only groups keep apart, and returns how many groups there are.
std::int64_t join_groups(std::vector<RowRun>& runs) {
  for (std::size_t parts = 2; parts <= runs.size() / 2; ++parts) {
    bool repeats = runs.size() % parts == 0;
    for (std::size_t i = parts; repeats && i < runs.size(); ++i)
      repeats = runs[i - parts].goes_on_in(runs[i]) && runs[i - parts].size == runs[i].size;
    if (!repeats) continue;
    const auto groups = static_cast<std::int64_t>(runs.size() / parts);
    runs.resize(parts);
    for (RowRun& run : runs) run.size *= groups;
    return groups;
  }
  return 1;
}

}  // namespace

Conversion describe_rows(const Weights& weights, const std::vector<FoundRow>& rows) {
  std::vector<RowRun> runs;
  for (auto rest = std::span(rows); !rest.empty(); rest = rest.subspan(runs.back().size))
    runs.push_back(longest_run(rest));
  Conversion conversion{.groups = join_groups(runs)};
  for (const auto& [first, size, interleave] : runs) {
    const std::string name = parameter_name(weights.ours[first.weight]->id);
    auto& part = conversion.parts.emplace_back(Conversion::Part{name, first.transposed});
    part.interleave = interleave;
    if (size != RowView(weights.shapes.at(name), first.transposed).count)
      part.rows = Slice{first.row, first.row + size};
  }
  return conversion;
}

}  // namespace ttrace
