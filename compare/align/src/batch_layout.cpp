#include "align/batch_layout.h"

#include <algorithm>
#include <ranges>
#include <utility>

namespace ttrace {
namespace {

using Kind = BatchLayout::Kind;

bool fit_together(std::int64_t reference, std::int64_t candidate, const Paddings& paddings) {
  return reference == candidate || paddings.contains({reference, candidate});
}

std::optional<Box> whole_box(const Shape& reference, const Shape& candidate,
                             const Paddings& paddings) {
  const auto same = [&](auto r, auto c) { return fit_together(r, c, paddings); };
  if (!std::ranges::equal(reference, candidate, same)) return std::nullopt;
  return common_box(reference, candidate);
}

/// One run's side of a pair of samples.
struct Place {
  const Sample& sample;
  const Microbatch& microbatch;
  const Shape& shape;
};

std::optional<std::vector<IndexRange>> batch_ranges(const BatchLayout& layout, const Place& r,
                                                    const Place& c) {
  const auto r_extent = r.shape[layout.dim];
  const auto c_extent = c.shape[layout.dim];
  if (r_extent % r.microbatch.rows != 0 || c_extent % c.microbatch.rows != 0) return std::nullopt;
  const auto r_each = r_extent / r.microbatch.rows;
  const auto c_each = c_extent / c.microbatch.rows;
  IndexRange within{0, 0, r_each};
  if (layout.positions == layout.dim) {
    if (r_each != r.microbatch.length || c_each != c.microbatch.length) return std::nullopt;
    within = {r.sample.span.begin, c.sample.span.begin, r.sample.span.size()};
  } else if (r_each != c_each) {
    return std::nullopt;
  }
  if (layout.kind == Kind::batch_major) {
    return {{{(r.sample.row * r_each) + within.reference,
              (c.sample.row * c_each) + within.candidate, within.size}}};
  }
  if (r_each == 1) return std::nullopt;  // That is the batch alone, which the other kind covers.
  std::vector<IndexRange> ranges;
  for (std::int64_t i = 0; i < within.size; ++i) {
    ranges.push_back({((within.reference + i) * r.microbatch.rows) + r.sample.row,
                      ((within.candidate + i) * c.microbatch.rows) + c.sample.row, 1});
  }
  return ranges;
}

std::optional<Box> sample_box(const BatchLayout& layout, const Place& r, const Place& c,
                              const Paddings& paddings) {
  if (r.shape.size() != c.shape.size() || layout.dim >= r.shape.size()) return std::nullopt;
  Box box = common_box(r.shape, c.shape);
  const bool moved = r.microbatch.length != c.microbatch.length || r.sample.span != c.sample.span;
  // Leaving positions in is right only if that pairs the same ones.
  if (moved && !layout.positions && !layout.trimmed &&
      std::ranges::count(r.shape, r.microbatch.length) > 0)
    return std::nullopt;
  for (std::size_t dim = 0; dim < box.size(); ++dim) {
    const bool counts_positions =
        r.shape[dim] == r.microbatch.length && c.shape[dim] == c.microbatch.length;
    // Attention scores count positions twice: queries, then keys.
    const bool keys = moved && layout.positions && dim == *layout.positions + 1 &&
                      counts_positions && dim + 1 == box.size() &&
                      (box.size() > 3 || r.shape[dim] != c.shape[dim]);
    if (dim == layout.dim) {
      auto ranges = batch_ranges(layout, r, c);
      if (!ranges) return std::nullopt;
      box[dim] = std::move(*ranges);
    } else if (dim == layout.positions || keys) {
      if (!counts_positions) return std::nullopt;
      box[dim] = {{r.sample.span.begin, c.sample.span.begin, r.sample.span.size()}};
    } else if (!layout.trimmed && !fit_together(r.shape[dim], c.shape[dim], paddings)) {
      return std::nullopt;
    }
  }
  return box;
}

/// Whether some microbatches are shorter along a dim, and the longest of each run equally long.
bool are_padded_apart(const BatchLayout& layout, const std::vector<Assembly>& reference,
                      const std::vector<Assembly>& candidate) {
  bool differ = false;
  for (std::size_t dim = 0; dim < reference.front().shape.size(); ++dim) {
    if (dim == layout.dim || dim == layout.positions) continue;
    const auto extent = [dim](const Assembly& part) {
      return dim < part.shape.size() ? part.shape[dim] : -1;
    };
    const auto [our_least, our_most] =
        std::ranges::minmax(reference | std::views::transform(extent));
    const auto [least, most] = std::ranges::minmax(candidate | std::views::transform(extent));
    if (most != our_most) return false;
    differ = differ || std::min(least, our_least) < most;
  }
  return differ;
}

std::optional<std::vector<Alignment::Link>> concatenate(const SampleMap::Nesting& nesting,
                                                        std::size_t dim,
                                                        const std::vector<Assembly>& reference,
                                                        const std::vector<Assembly>& candidate) {
  const bool theirs = nesting.candidate_cuts;
  std::vector<Alignment::Link> links;
  for (std::size_t uncut = 0; uncut < nesting.parts.size(); ++uncut) {
    const Shape& whole = (theirs ? reference : candidate)[uncut].shape;
    std::int64_t offset = 0;
    for (const std::size_t part : nesting.parts[uncut]) {
      Shape shape = (theirs ? candidate : reference)[part].shape;
      if (dim >= shape.size() || shape.size() != whole.size()) return std::nullopt;
      const auto size = std::exchange(shape[dim], whole[dim]);
      if (shape != whole) return std::nullopt;
      Box box = common_box(whole, whole);
      box[dim] = {{theirs ? offset : 0, theirs ? 0 : offset, size}};
      links.push_back({theirs ? uncut : part, theirs ? part : uncut, {std::move(box)}});
      offset += size;
    }
    if (dim >= whole.size() || offset != whole[dim]) return std::nullopt;
  }
  return links;
}

std::optional<Assembly> reduce(const std::vector<Assembly>& parts, const Batches& batches,
                               Kind kind) {
  std::vector<double> weights;
  double total = 0;
  for (const Microbatch& microbatch : batches.microbatches) {
    const auto share = kind == Kind::sample_mean ? microbatch.rows : microbatch.targets;
    total += weights.emplace_back(kind == Kind::sum ? 1 : static_cast<double>(share));
  }
  for (double& weight : weights) weight /= kind == Kind::sum ? 1 : std::max(total, 1.0);
  if (kind == Kind::same) weights.clear();
  return merge(parts, weights);
}

}  // namespace

std::vector<BatchLayout> batch_layouts(const SampleMap& samples, std::size_t dims) {
  std::vector<BatchLayout> found;
  const bool ragged = samples.reference.ragged || samples.candidate.ragged;
  if (samples.same_microbatches) found.push_back({Kind::direct});
  for (const Kind kind : {Kind::batch_major, Kind::batch_minor}) {
    for (std::size_t dim = 0; dim < dims; ++dim) {
      if (!samples.same_microbatches) found.push_back({kind, dim});
      for (std::size_t positions = 0; ragged && positions < dims; ++positions)
        found.push_back({kind, dim, positions});
    }
  }
  if (samples.same_microbatches) return found;
  for (std::size_t dim = 0; samples.nesting && dim < dims; ++dim)
    found.push_back({Kind::concatenated, dim});
  for (std::size_t dim = 0; dim < std::min<std::size_t>(dims, 2); ++dim)
    found.push_back({Kind::batch_major, dim, std::nullopt, true});
  for (const Kind kind : {Kind::same, Kind::sum, Kind::sample_mean, Kind::target_mean})
    found.push_back({kind});
  return found;
}

std::optional<Alignment> pair_in_order(std::vector<Assembly> reference,
                                       std::vector<Assembly> candidate, const Paddings& paddings) {
  if (reference.size() != candidate.size()) return std::nullopt;
  std::vector<Alignment::Link> links;
  for (std::size_t i = 0; i < reference.size(); ++i) {
    auto box = whole_box(reference[i].shape, candidate[i].shape, paddings);
    if (!box) return std::nullopt;
    links.push_back({i, i, {std::move(*box)}});
  }
  return Alignment{std::move(reference), std::move(candidate), std::move(links)};
}

std::optional<Alignment> pair_microbatches(const SampleMap& samples, const BatchLayout& layout,
                                           std::vector<Assembly> reference,
                                           std::vector<Assembly> candidate,
                                           const Paddings& paddings) {
  if (reference.size() != samples.reference.microbatches.size() ||
      candidate.size() != samples.candidate.microbatches.size()) {
    return std::nullopt;
  }
  std::vector<Alignment::Link> links;
  if (layout.kind == Kind::direct) {
    if (!samples.same_microbatches) return std::nullopt;
    for (std::size_t r = 0; r < reference.size(); ++r) {
      const auto c = (*samples.same_microbatches)[r];
      auto box = whole_box(reference[r].shape, candidate[c].shape, paddings);
      if (!box) return std::nullopt;
      links.push_back({r, c, {std::move(*box)}});
    }
  } else if (layout.kind == Kind::batch_major || layout.kind == Kind::batch_minor) {
    if (layout.trimmed && !are_padded_apart(layout, reference, candidate)) return std::nullopt;
    for (const auto& [r, c] : samples.pairs) {
      auto box = sample_box(
          layout, {r, samples.reference.microbatches[r.microbatch], reference[r.microbatch].shape},
          {c, samples.candidate.microbatches[c.microbatch], candidate[c.microbatch].shape},
          paddings);
      if (!box) return std::nullopt;
      links.push_back({r.microbatch, c.microbatch, {std::move(*box)}});
    }
  } else if (layout.kind == Kind::concatenated) {
    auto joined = samples.nesting ? concatenate(*samples.nesting, layout.dim, reference, candidate)
                                  : std::nullopt;
    if (!joined) return std::nullopt;
    links = std::move(*joined);
  } else {
    if (reference.empty() || candidate.empty() ||
        !whole_box(reference.front().shape, candidate.front().shape, paddings))
      return std::nullopt;
    auto ours = reduce(reference, samples.reference, layout.kind);
    auto theirs = reduce(candidate, samples.candidate, layout.kind);
    if (!ours || !theirs) return std::nullopt;
    return Alignment::of(std::move(*ours), std::move(*theirs));
  }
  return Alignment{std::move(reference), std::move(candidate), std::move(links)};
}

}  // namespace ttrace
