#include "graph/overlap.h"

#include <algorithm>

namespace ttrace {
namespace {

constexpr std::int64_t kProbeLength = 256;

std::vector<ElementRun> overlaps(const std::vector<IndexRange>& ranges,
                                 const std::vector<Slice>& reference,
                                 const std::vector<Slice>& candidate) {
  std::vector<ElementRun> found;
  for (const IndexRange& range : ranges) {
    const auto shift = range.reference - range.candidate;
    std::int64_t r_start = 0;
    for (const Slice& r : reference) {
      std::int64_t c_start = 0;
      for (const Slice& c : candidate) {
        const auto begin = std::max({range.reference, r.begin, c.begin + shift});
        const auto end = std::min({range.reference + range.size, r.end, c.end + shift});
        if (begin < end) {
          found.push_back(
              {begin, r_start + begin - r.begin, c_start + begin - shift - c.begin, end - begin});
        }
        c_start += c.size();
      }
      r_start += r.size();
    }
  }
  return found;
}

/// The elements that lie `steps` strides from `base`. Their size is that of `steps`.
ElementRun moved_by(const ElementRun& base, const ElementRun& stride, const ElementRun& steps) {
  return {base.whole + (steps.whole * stride.whole),
          base.reference + (steps.reference * stride.reference),
          base.candidate + (steps.candidate * stride.candidate), steps.size};
}

/// Keeps the first, a middle and the last index of a leading dim, or the ends of the last dim.
void thin(std::vector<ElementRun>& all, std::int64_t length) {
  const auto part = [&](ElementRun o, int thirds) {
    const auto size = std::min(o.size, length);
    const auto skip = (o.size - size) * thirds / 3;
    return ElementRun{o.whole + skip, o.reference + skip, o.candidate + skip, size};
  };
  std::int64_t total = 0;
  for (const ElementRun& overlap : all) total += overlap.size;
  if (total > 3 * length)
    all = {part(all.front(), 0), part(all[all.size() / 2], 2), part(all.back(), 3)};
}

}  // namespace

TileIntersection::TileIntersection(const Tile& reference, const Tile& candidate, const Shape& whole,
                                   const Box& box, bool probe)
    : reference_flat_(reference.flat), candidate_flat_(candidate.flat) {
  const auto extent = [](const std::vector<Slice>& slices) {
    std::int64_t sum = 0;
    for (const Slice& slice : slices) sum += slice.size();
    return sum;
  };
  ElementRun stride{1, 1, 1};
  for (std::size_t dim = box.size(); dim-- > 0;) {
    auto shared = overlaps(box[dim], reference.region[dim], candidate.region[dim]);
    if (shared.empty()) {
      dims_.clear();
      return;
    }
    if (probe) thin(shared, dim + 1 == box.size() ? kProbeLength : 1);
    const ElementRun size{whole[dim], extent(reference.region[dim]), extent(candidate.region[dim])};
    // Trailing dims that both shards hold entirely make one long run.
    const auto all = shared.front().size;
    const bool entire =
        shared.size() == 1 && all == size.whole && all == size.reference && all == size.candidate;
    if (!entire || !dims_.empty()) dims_.push_back({std::move(shared), stride});
    stride = {stride.whole * size.whole, stride.reference * size.reference,
              stride.candidate * size.candidate};
  }
  if (dims_.empty()) dims_.push_back({{{0, 0, 0, stride.whole}}, {1, 1, 1}});
  std::ranges::reverse(dims_);

  hull_ = {stride.whole, 0};
  const Dim& outer = dims_.front();
  for (const ElementRun& o : outer.overlaps) {
    const ElementRun first = moved_by({}, outer.stride, o);
    const Slice steps = reach(outer, first, {0, stride.whole});
    if (steps.size() <= 0) continue;
    hull_.begin = std::min(hull_.begin, first.whole + (steps.begin * outer.stride.whole));
    hull_.end = std::max(hull_.end, first.whole + (steps.end * outer.stride.whole));
  }
  if (hull_.size() <= 0) hull_ = {};
}

/// Which of the `first.size` indices from `first` on can hold something of the window and of both
/// flat ranges.
Slice TileIntersection::reach(const Dim& dim, const ElementRun& first, Slice window) const {
  Slice steps{0, first.size};
  const auto limit = [&](std::int64_t start, std::int64_t stride, Slice range) {
    if (range.begin > start) steps.begin = std::max(steps.begin, (range.begin - start) / stride);
    if (range.end < start + (first.size * stride))
      steps.end = std::min(steps.end, (range.end - start + stride - 1) / stride);
  };
  limit(first.whole, dim.stride.whole, window);
  limit(first.reference, dim.stride.reference, reference_flat_);
  limit(first.candidate, dim.stride.candidate, candidate_flat_);
  return steps;
}

void TileIntersection::visit(Slice window, const Visit& visit) const {
  if (hull_.size() > 0) descend(0, {}, window, visit);
}

void TileIntersection::descend(std::size_t dim, const ElementRun& base, Slice window,
                               const Visit& visit) const {
  const Dim& along = dims_[dim];
  for (const ElementRun& overlap : along.overlaps) {
    const ElementRun first = moved_by(base, along.stride, overlap);
    if (dim + 1 < dims_.size()) {
      const Slice steps = reach(along, first, window);
      for (auto i = steps.begin; i < steps.end; ++i)
        descend(dim + 1, moved_by(first, along.stride, {i, i, i}), window, visit);
      continue;
    }
    const auto begin = std::max({std::int64_t{0}, window.begin - first.whole,
                                 reference_flat_.begin - first.reference,
                                 candidate_flat_.begin - first.candidate});
    const auto end =
        std::min({overlap.size * along.stride.whole, window.end - first.whole,
                  reference_flat_.end - first.reference, candidate_flat_.end - first.candidate});
    if (begin < end) visit(moved_by(first, {1, 1, 1}, {begin, begin, begin, end - begin}));
  }
}

Tile whole_tile(const Shape& shape) {
  Tile tile{.flat = {0, element_count(shape)}};
  for (const auto extent : shape) tile.region.push_back({{0, extent}});
  return tile;
}

Box common_box(const Shape& reference, const Shape& candidate) {
  Box box;
  for (std::size_t dim = 0; dim < reference.size(); ++dim) {
    box.push_back({{0, 0, std::min(reference[dim], candidate[dim])}});
  }
  return box;
}

}  // namespace ttrace
