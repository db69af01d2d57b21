#include "measure.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "crew.h"
#include "pass.h"

namespace ttrace {
namespace {

constexpr std::int64_t kMostVectorRows = 1 << 16;
/// Past this many, neighbouring rows count as one, so that their sums fit in a bounded memory.
constexpr std::int64_t kMostSummedRows = 1 << 21;

std::int64_t row_length(const Shape& shape, bool rows_are_dim0) {
  const auto count = element_count(shape);
  if (count == 0 || shape.empty()) return 1;
  if (shape.size() == 1) return (count + kMostVectorRows - 1) / kMostVectorRows;
  return rows_are_dim0 ? count / shape.front() : shape.back();
}

RowGrid row_grid(const std::vector<Assembly>& reference, bool rows_are_dim0) {
  const auto joining = [&](std::int64_t joined) {
    RowGrid grid;
    for (const Assembly& assembly : reference) {
      const auto length = joined * row_length(assembly.shape, rows_are_dim0);
      const auto rows = (element_count(assembly.shape) + length - 1) / length;
      grid.lengths.push_back(length);
      grid.first.push_back(grid.first.back() + static_cast<std::size_t>(rows));
    }
    return grid;
  };
  RowGrid grid = joining(1);
  const auto rows = static_cast<std::int64_t>(grid.first.back());
  return rows <= kMostSummedRows ? grid : joining((rows + kMostSummedRows - 1) / kMostSummedRows);
}

void locate_worst_row(Copy& copy, const Alignment& alignment, const RowGrid& grid,
                      bool rows_are_dim0) {
  if (copy.statistics.rows == 0) return;
  const auto row = static_cast<std::size_t>(copy.statistics.worst_row);
  copy.worst_part =
      static_cast<std::size_t>(std::ranges::upper_bound(grid.first, row) - grid.first.begin()) - 1;
  const Shape& shape = alignment.reference[copy.worst_part].shape;
  auto element =
      static_cast<std::int64_t>(row - grid.first[copy.worst_part]) * grid.lengths[copy.worst_part];
  copy.worst_index = shape;
  for (std::size_t dim = shape.size(); dim-- > 0; element /= shape[dim])
    copy.worst_index[dim] = element % shape[dim];
  if (shape.size() > 1) copy.worst_index.resize(rows_are_dim0 ? 1 : shape.size() - 1);
}

Copy measure_copy(const Alignment& alignment, std::size_t r_copy, std::size_t c_copy,
                  const MeasureOptions& options, const RowGrid& grid) {
  const PassResult sums = run_pass(alignment, r_copy, c_copy, options, grid);
  if (options.probe) return {.statistics = summarize(sums.rows, sums.count, 0)};
  const double floor =
      std::max(options.floor, options.element_floor * std::sqrt(static_cast<double>(sums.count)));
  Copy copy{summarize(sums.rows, sums.count, floor), {sums.by_rank.begin(), sums.by_rank.end()}};
  locate_worst_row(copy, alignment, grid, options.rows_are_dim0);
  return copy;
}

/// Hashes all that a measurement depends on. Values go by their checksums.
class MeasureKey {
 public:
  MeasureKey(const Alignment& alignment, const MeasureOptions& o) {
    add(o.scale, o.rows_are_dim0, o.floor, o.element_floor, o.agreement.value_or(-1), o.guide_scale,
        o.round_reference, o.fill_limit.value_or(-1), alignment.reference, alignment.candidate,
        alignment.links);
  }

  [[nodiscard]] std::uint64_t value() const { return checksum(std::as_bytes(std::span(numbers_))); }

 private:
  template <typename... Parts>
  void add(const Parts&... parts) {
    (put(parts), ...);
  }
  void put(std::integral auto number) { numbers_.push_back(static_cast<std::uint64_t>(number)); }
  void put(double number) { put(std::bit_cast<std::uint64_t>(number)); }
  template <typename Item>
  void put(const std::vector<Item>& items) {
    put(items.size());
    for (const Item& item : items) put(item);
  }
  void put(const Slice& s) { add(s.begin, s.end); }
  void put(const Stretch& s) { add(s.reference, s.candidate, s.size); }
  void put(const Alignment::Link& l) { add(l.reference, l.candidate, l.boxes); }
  void put(const Assembly& a) { add(a.shape, a.slots); }
  void put(const Slot& s) { add(s.region, s.flat, s.versions); }
  void put(const Piece& p) { add(p.terms, p.holders); }
  void put(const Term& t) { add(t.weight, t.shard); }
  void put(const Shard& s) {
    add(s.rank, s.record->checksum, static_cast<int>(s.record->dtype));
    for (const Shard* guide : s.guides) put(guide != nullptr ? guide->record->checksum : 0);
  }

  std::vector<std::uint64_t> numbers_;
};

}  // namespace

std::size_t most_copies(const std::vector<Assembly>& assemblies) {
  std::size_t most = 1;
  for (const Assembly& assembly : assemblies) most = std::max(most, assembly.copies());
  return most;
}

Alignment Alignment::of(Assembly reference, Assembly candidate) {
  Box box = common_box(reference.shape, candidate.shape);
  Alignment alignment{.links = {{0, 0, {std::move(box)}}}};
  alignment.reference.push_back(std::move(reference));
  alignment.candidate.push_back(std::move(candidate));
  return alignment;
}

std::vector<Copy> measure(const Alignment& alignment, const MeasureOptions& options) {
  Crew& crew = Crew::current();
  const auto key = options.probe ? 0 : MeasureKey(alignment, options).value();
  if (const std::any* known = options.probe ? nullptr : crew.recall(key))
    return std::any_cast<std::vector<Copy>>(*known);
  const RowGrid grid = row_grid(alignment.reference, options.rows_are_dim0);
  std::vector<Copy> copies;
  for (std::size_t c = 0; c < most_copies(alignment.candidate); ++c) {
    copies.push_back(measure_copy(alignment, 0, c, options, grid));
  }
  // Replicas of the reference that disagree mean that its layout was guessed wrong.
  for (std::size_t r = 1; r < most_copies(alignment.reference); ++r) {
    copies.push_back(measure_copy(alignment, r, 0, options, grid));
  }
  if (!options.probe) crew.remember(key, copies);
  return copies;
}

}  // namespace ttrace
