#include "ttrace/layout.h"

#include <algorithm>
#include <functional>
#include <map>
#include <numeric>

namespace ttrace {
namespace {

using Slices = std::vector<Slice>;

std::int64_t total(const Slices& slices) {
  std::int64_t sum = 0;
  for (const Slice& slice : slices) sum += slice.size();
  return sum;
}

Region full_region(const Shape& shape) {
  Region region;
  for (const auto extent : shape) region.push_back({{0, extent}});
  return region;
}

/// Rewrites ranges of a part, which holds `outer` of its parent, as ranges of that parent.
Slices compose(const Slices& outer, const Slices& inner) {
  Slices result;
  for (const Slice& wanted : inner) {
    std::int64_t start = 0;
    for (const Slice& held : outer) {
      const auto begin = std::max(wanted.begin, start) - start + held.begin;
      const auto end = std::min(wanted.end, start + held.size()) - start + held.begin;
      start += held.size();
      if (begin >= end) continue;
      if (result.empty() || result.back().end != begin) result.push_back({begin, end});
      result.back().end = end;
    }
  }
  return result;
}

/// The ranges of a dim that one position holds.
std::optional<Slices> cut(const Placement& placement, std::int64_t extent) {
  const std::int64_t index = placement.at.index;
  const std::int64_t size = placement.at.size;
  const Split& split = placement.split;
  if (split.kind == Split::Kind::zigzag) {
    if (extent % (2 * size) != 0) return std::nullopt;
    const auto piece = extent / (2 * size);
    return Slices{{index * piece, (index + 1) * piece},
                  {extent - ((index + 1) * piece), extent - (index * piece)}};
  }
  if (split.sections.empty()) {
    const auto chunk = (extent + size - 1) / size;
    return Slices{{std::min(index * chunk, extent), std::min((index + 1) * chunk, extent)}};
  }
  const auto units = size * std::reduce(split.sections.begin(), split.sections.end(), 0L);
  if (extent % units != 0) return std::nullopt;
  Slices slices;
  std::int64_t start = 0;
  for (const int section : split.sections) {
    const auto piece = extent / units * section;
    slices.push_back({start + (index * piece), start + ((index + 1) * piece)});
    start += piece * size;
  }
  return slices;
}

std::optional<std::size_t> dim_of(const Split& split, std::size_t dims) {
  const auto dim = split.dim < 0 ? split.dim + static_cast<std::int64_t>(dims) : split.dim;
  if (dim < 0 || dim >= static_cast<std::int64_t>(dims)) return std::nullopt;
  return static_cast<std::size_t>(dim);
}

std::optional<Shape> concatenate(Placement placement,
                                 const std::map<int, std::vector<std::size_t>>& parts,
                                 const std::vector<Shape>& shapes, std::vector<Region>& regions) {
  Shape whole = shapes.front();
  const auto dim = dim_of(placement.split, whole.size());
  if (!dim) return std::nullopt;
  whole[*dim] = 0;
  for (Shape shape : shapes) {
    if (shape.size() != whole.size()) return std::nullopt;
    shape[*dim] += whole[*dim];
    whole[*dim] = shape[*dim];
    if (shape != whole) return std::nullopt;
  }
  const bool contiguous =
      placement.split.kind == Split::Kind::sliced && placement.split.sections.empty();
  std::int64_t start = 0;
  for (const auto& [index, part] : parts) {
    const auto extent = shapes.at(static_cast<std::size_t>(index))[*dim];
    placement.at.index = index;
    const auto held = contiguous ? Slices{{start, start + extent}} : cut(placement, whole[*dim]);
    if (!held || total(*held) != extent) return std::nullopt;
    for (const auto i : part) regions[i][*dim] = compose(*held, regions[i][*dim]);
    start += extent;
  }
  return whole;
}

/// Joins shards from the innermost axis outwards, moving their regions as it goes.
std::optional<Shape> join_shards(std::span<const LocalShape> shards,
                                 const std::vector<std::size_t>& group, std::size_t level,
                                 std::vector<Region>& regions) {
  const LocalShape& first = shards[group.front()];
  if (level == first.layout.size()) {
    const auto alike = [&](std::size_t i) { return shards[i].shape == first.shape; };
    return std::ranges::all_of(group, alike) ? std::optional(first.shape) : std::nullopt;
  }
  const Placement& placement = first.layout[level];
  std::map<int, std::vector<std::size_t>> parts;
  for (const auto i : group) parts[shards[i].layout[level].at.index].push_back(i);
  const bool needs_all = placement.split.kind != Split::Kind::replicated;
  if (needs_all && std::ssize(parts) != placement.at.size) return std::nullopt;

  std::vector<Shape> shapes;
  for (const auto& [index, part] : parts) {
    auto shape = join_shards(shards, part, level + 1, regions);
    if (!shape) return std::nullopt;
    shapes.push_back(std::move(*shape));
  }
  if (placement.split.cuts()) return concatenate(placement, parts, shapes, regions);
  const bool alike = std::ranges::count(shapes, shapes.front()) == std::ssize(shapes);
  return alike ? std::optional(shapes.front()) : std::nullopt;
}

}  // namespace

std::int64_t element_count(const Shape& shape) {
  return std::reduce(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies{});
}

std::optional<Slice> first_gap(std::span<const Slice> slices, std::int64_t extent) {
  Slices sorted(slices.begin(), slices.end());
  std::ranges::sort(sorted);
  std::int64_t covered = 0;
  for (const Slice& slice : sorted) {
    if (covered >= extent) break;
    if (slice.size() <= 0) continue;
    if (slice.begin > covered) return Slice{covered, std::min(slice.begin, extent)};
    covered = std::max(covered, slice.end);
  }
  return covered < extent ? std::optional(Slice{covered, extent}) : std::nullopt;
}

std::optional<Region> region_of(const Layout& layout, const Shape& whole) {
  Region region = full_region(whole);
  for (const Placement& placement : layout) {
    if (!placement.split.cuts()) continue;
    const auto dim = dim_of(placement.split, whole.size());
    if (!dim) return std::nullopt;
    const auto held = cut(placement, total(region[*dim]));
    if (!held) return std::nullopt;
    region[*dim] = compose(region[*dim], *held);
  }
  return region;
}

Shape shape_of(const Region& region) {
  Shape shape;
  for (const Slices& slices : region) shape.push_back(total(slices));
  return shape;
}

std::optional<Tiling> tile(std::span<const LocalShape> shards) {
  if (shards.empty()) return std::nullopt;
  const auto same_cut = [](const Placement& a, const Placement& b) {
    return a.split == b.split && a.at.size == b.at.size;
  };
  Tiling tiling;
  std::vector<std::size_t> group;
  for (const LocalShape& shard : shards) {
    if (!std::ranges::equal(shard.layout, shards.front().layout, same_cut)) return std::nullopt;
    group.push_back(group.size());
    tiling.regions.push_back(full_region(shard.shape));
  }
  auto whole = join_shards(shards, group, 0, tiling.regions);
  if (!whole) return std::nullopt;
  tiling.whole = std::move(*whole);
  return tiling;
}

}  // namespace ttrace
