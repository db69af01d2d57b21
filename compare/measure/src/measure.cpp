#include "measure/measure.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "pass.h"
#include "sketch_pass.h"

namespace ttrace {
namespace {

constexpr std::int64_t kMaxVectorRows = 1 << 16;
/// Past this many, neighbouring rows count as one, so that their sums fit in a bounded memory.
constexpr std::int64_t kMaxSummedRows = 1 << 21;

std::int64_t row_length(const Shape& shape, bool rows_are_dim0) {
  const auto count = element_count(shape);
  if (count == 0 || shape.empty()) return 1;
  if (shape.size() == 1) return (count + kMaxVectorRows - 1) / kMaxVectorRows;
  return rows_are_dim0 ? count / shape.front() : shape.back();
}

RowGrid row_grid(const std::vector<Assembly>& reference, bool rows_are_dim0, CommonSketch sketch) {
  const auto joining = [&](std::int64_t joined) {
    RowGrid grid;
    for (const Assembly& assembly : reference) {
      const auto length = sketch ? sketch.row_length(assembly.shape)
                                 : joined * row_length(assembly.shape, rows_are_dim0);
      const auto rows = (element_count(assembly.shape) + length - 1) / length;
      grid.lengths.push_back(length);
      grid.first.push_back(grid.first.back() + static_cast<std::size_t>(rows));
    }
    return grid;
  };
  RowGrid grid = joining(1);
  const auto rows = static_cast<std::int64_t>(grid.first.back());
  return rows <= kMaxSummedRows ? grid : joining((rows + kMaxSummedRows - 1) / kMaxSummedRows);
}

void locate_worst_row(ReplicaDifference& replica, const Alignment& alignment, const RowGrid& grid,
                      bool rows_are_dim0) {
  if (replica.statistics.rows == 0) return;
  const auto row = static_cast<std::size_t>(replica.statistics.worst_row);
  replica.worst_part =
      static_cast<std::size_t>(std::ranges::upper_bound(grid.first, row) - grid.first.begin()) - 1;
  const Shape& shape = alignment.reference[replica.worst_part].shape;
  auto element = static_cast<std::int64_t>(row - grid.first[replica.worst_part]) *
                 grid.lengths[replica.worst_part];
  replica.worst_index = shape;
  for (std::size_t dim = shape.size(); dim-- > 0; element /= shape[dim])
    replica.worst_index[dim] = element % shape[dim];
  if (shape.size() > 1) replica.worst_index.resize(rows_are_dim0 ? 1 : shape.size() - 1);
}

ReplicaDifference compare_elements(Executor& executor, std::vector<ShardOverlap> overlaps,
                                   const MeasureOptions& options, const RowGrid& grid) {
  const PassResult sums = run_pass(executor, std::move(overlaps), options, grid);
  const double floor =
      std::max(options.floor, options.element_floor * std::sqrt(static_cast<double>(sums.count)));
  return {summarize(sums.rows, sums.count, options.probe ? 0 : floor),
          {sums.by_rank.begin(), sums.by_rank.end()}};
}

/// Hashes all that a measurement depends on. Values go by their checksums.
class MeasureKey {
 public:
  MeasureKey(const Alignment& alignment, const MeasureOptions& o) {
    add(o.scale, o.rows_are_dim0, o.floor, o.element_floor, o.agreement.value_or(-1),
        o.moment_scale, o.round_reference, o.fill_limit.value_or(-1), alignment.reference,
        alignment.candidate, alignment.links);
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
  void put(const IndexRange& s) { add(s.reference, s.candidate, s.size); }
  void put(const Alignment::Link& l) { add(l.reference, l.candidate, l.boxes); }
  void put(const Assembly& a) { add(a.shape, a.tiles); }
  void put(const Tile& s) { add(s.region, s.flat, s.replicas); }
  void put(const ShardSum& p) { add(p.terms, p.holders); }
  void put(const Term& t) { add(t.weight, t.shard); }
  void put(const Shard& s) {
    add(s.rank, s.record->checksum, static_cast<int>(s.record->dtype));
    for (const Shard* moment : s.moments) put(moment != nullptr ? moment->record->checksum : 0);
  }

  std::vector<std::uint64_t> numbers_;
};

}  // namespace

std::vector<ReplicaDifference> measure(Executor& executor, const Alignment& alignment,
                                       const MeasureOptions& options) {
  const auto key = options.probe ? 0 : MeasureKey(alignment, options).value();
  if (const std::any* known = options.probe ? nullptr : executor.recall(key))
    return std::any_cast<std::vector<ReplicaDifference>>(*known);
  CommonSketch sketch;
  sketch.add(alignment.reference);
  sketch.add(alignment.candidate);
  if (sketch && executor.held() != nullptr) executor.held()->trim();
  const RowGrid grid = row_grid(alignment.reference, options.rows_are_dim0, sketch);
  std::vector<ReplicaDifference> replicas;
  const auto add = [&](std::size_t ours, std::size_t theirs) {
    auto overlaps = find_overlaps(alignment, ours, theirs, options.probe && !sketch);
    replicas.push_back(sketch ? compare_sketches(alignment, overlaps, sketch, options)
                              : compare_elements(executor, std::move(overlaps), options, grid));
    if (!options.probe) locate_worst_row(replicas.back(), alignment, grid, options.rows_are_dim0);
  };
  for (std::size_t c = 0; c < most_replicas(alignment.candidate); ++c) add(0, c);
  // Replicas of the reference that disagree mean that its layout was inferred wrongly.
  for (std::size_t r = 1; r < most_replicas(alignment.reference); ++r) add(r, 0);
  if (!options.probe) executor.remember(key, replicas);
  return replicas;
}

double norm_of(Executor& executor, const Tensor& tensor, const InferredLayout& layout,
               const Shape* beyond) {
  const auto assembly = tensor.missing().empty() ? assemble(tensor.shards, layout) : std::nullopt;
  if (!assembly) return 0;
  Alignment alignment = Alignment::of(*assembly, *assembly);
  Box& box = alignment.links.front().boxes.front();
  for (std::size_t dim = 0; beyond != nullptr && dim < box.size(); ++dim) {
    const auto start = beyond->at(dim);
    if (start != assembly->shape[dim]) box[dim] = {{start, start, assembly->shape[dim] - start}};
  }
  const Statistics s = measure(executor, alignment, {.rows_are_dim0 = true}).front().statistics;
  return s.misaligned ? 0 : s.reference_norm;
}

}  // namespace ttrace
