#include "batching.h"

#include <algorithm>

namespace ttrace {
namespace {

using Kind = Batching::Kind;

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
  const Cell& cell;
  const Shape& shape;
};

std::optional<std::vector<Stretch>> batch_stretches(const Batching& batching, const Place& r,
                                                    const Place& c) {
  const auto r_extent = r.shape[batching.dim];
  const auto c_extent = c.shape[batching.dim];
  if (r_extent % r.cell.rows != 0 || c_extent % c.cell.rows != 0) return std::nullopt;
  const auto r_each = r_extent / r.cell.rows;
  const auto c_each = c_extent / c.cell.rows;
  Stretch within{0, 0, r_each};
  if (batching.positions == batching.dim) {
    if (r_each != r.cell.length || c_each != c.cell.length) return std::nullopt;
    within = {r.sample.span.begin, c.sample.span.begin, r.sample.span.size()};
  } else if (r_each != c_each) {
    return std::nullopt;
  }
  if (batching.kind == Kind::batch_major) {
    return {{{(r.sample.row * r_each) + within.reference,
              (c.sample.row * c_each) + within.candidate, within.size}}};
  }
  if (r_each == 1) return std::nullopt;  // That is the batch alone, which the other kind covers.
  std::vector<Stretch> stretches;
  for (std::int64_t i = 0; i < within.size; ++i) {
    stretches.push_back({((within.reference + i) * r.cell.rows) + r.sample.row,
                         ((within.candidate + i) * c.cell.rows) + c.sample.row, 1});
  }
  return stretches;
}

std::optional<Box> sample_box(const Batching& batching, const Place& r, const Place& c,
                              const Paddings& paddings) {
  if (r.shape.size() != c.shape.size() || batching.dim >= r.shape.size()) return std::nullopt;
  Box box = common_box(r.shape, c.shape);
  const bool moved = r.cell.length != c.cell.length || r.sample.span != c.sample.span;
  // Leaving positions in is right only if that pairs the same ones.
  if (moved && !batching.positions && std::ranges::count(r.shape, r.cell.length) > 0)
    return std::nullopt;
  for (std::size_t dim = 0; dim < box.size(); ++dim) {
    const bool counts_positions = r.shape[dim] == r.cell.length && c.shape[dim] == c.cell.length;
    // Attention scores count positions twice: queries, then keys.
    const bool keys = moved && batching.positions && dim == *batching.positions + 1 &&
                      counts_positions && dim + 1 == box.size() &&
                      (box.size() > 3 || r.shape[dim] != c.shape[dim]);
    if (dim == batching.dim) {
      auto stretches = batch_stretches(batching, r, c);
      if (!stretches) return std::nullopt;
      box[dim] = std::move(*stretches);
    } else if (dim == batching.positions || keys) {
      if (!counts_positions) return std::nullopt;
      box[dim] = {{r.sample.span.begin, c.sample.span.begin, r.sample.span.size()}};
    } else if (!fit_together(r.shape[dim], c.shape[dim], paddings)) {
      return std::nullopt;
    }
  }
  return box;
}

std::optional<Assembly> reduce(const std::vector<Assembly>& parts, const Batches& batches,
                               Kind kind) {
  std::vector<double> weights;
  double total = 0;
  for (const Cell& cell : batches.cells) {
    const auto share = kind == Kind::sample_mean ? cell.rows : cell.targets;
    total += weights.emplace_back(kind == Kind::sum ? 1 : static_cast<double>(share));
  }
  for (double& weight : weights) weight /= kind == Kind::sum ? 1 : std::max(total, 1.0);
  if (kind == Kind::same) weights.clear();
  return merge(parts, weights);
}

}  // namespace

std::vector<Batching> batchings(const SampleMap& samples, std::size_t dims) {
  std::vector<Batching> found;
  const bool ragged = samples.reference.ragged || samples.candidate.ragged;
  if (samples.partners) found.push_back({Kind::direct});
  for (const Kind kind : {Kind::batch_major, Kind::batch_minor}) {
    for (std::size_t dim = 0; dim < dims; ++dim) {
      if (!samples.partners) found.push_back({kind, dim});
      for (std::size_t positions = 0; ragged && positions < dims; ++positions)
        found.push_back({kind, dim, positions});
    }
  }
  if (samples.partners) return found;
  for (const Kind kind : {Kind::same, Kind::sum, Kind::sample_mean, Kind::target_mean})
    found.push_back({kind});
  return found;
}

std::optional<Alignment> pair_cells(const SampleMap& samples, const Batching& batching,
                                    std::vector<Assembly> reference,
                                    std::vector<Assembly> candidate, const Paddings& paddings) {
  if (reference.size() != samples.reference.cells.size() ||
      candidate.size() != samples.candidate.cells.size()) {
    return std::nullopt;
  }
  std::vector<Alignment::Link> links;
  if (batching.kind == Kind::direct) {
    if (!samples.partners) return std::nullopt;
    for (std::size_t r = 0; r < reference.size(); ++r) {
      const auto c = (*samples.partners)[r];
      auto box = whole_box(reference[r].shape, candidate[c].shape, paddings);
      if (!box) return std::nullopt;
      links.push_back({r, c, {std::move(*box)}});
    }
  } else if (batching.kind == Kind::batch_major || batching.kind == Kind::batch_minor) {
    for (const auto& [r, c] : samples.pairs) {
      auto box =
          sample_box(batching, {r, samples.reference.cells[r.cell], reference[r.cell].shape},
                     {c, samples.candidate.cells[c.cell], candidate[c.cell].shape}, paddings);
      if (!box) return std::nullopt;
      links.push_back({r.cell, c.cell, {std::move(*box)}});
    }
  } else {
    if (reference.empty() || candidate.empty() ||
        !whole_box(reference.front().shape, candidate.front().shape, paddings))
      return std::nullopt;
    auto ours = reduce(reference, samples.reference, batching.kind);
    auto theirs = reduce(candidate, samples.candidate, batching.kind);
    if (!ours || !theirs) return std::nullopt;
    return Alignment::of(std::move(*ours), std::move(*theirs));
  }
  return Alignment{std::move(reference), std::move(candidate), std::move(links)};
}

}  // namespace ttrace
