#include <algorithm>

#include "align/aligner.h"
#include "graph/possible_layouts.h"
#include "ttrace/limits.h"

namespace ttrace {
namespace {

using ShardGroups = std::vector<std::vector<Shard>>;

/// A mean lets one replica's error hide, so it is inferred only for losses and the like.
constexpr std::int64_t kLargestMean = 4;

/// Layouts of one run that give the same whole shapes.
struct ShapeClass {
  std::vector<Assembly> shapes;  ///< By microbatch, without their tiles, which are large.
  std::vector<InferredLayout> layouts;
};

/// Whether two groups make up the same shape under any layout, as most microbatches do.
bool are_alike(const std::vector<Shard>& a, const std::vector<Shard>& b) {
  return std::ranges::equal(a, b, [&](const Shard& x, const Shard& y) {
    return x.record->shape == y.record->shape && x.record->layout == y.record->layout &&
           x.record->range == y.record->range &&
           x.stage_rank - a.front().stage_rank == y.stage_rank - b.front().stage_rank;
  });
}

std::optional<std::vector<Assembly>> whole_shapes(const ShardGroups& groups,
                                                  const std::vector<bool>& like_previous,
                                                  const InferredLayout& layout) {
  std::vector<Assembly> shapes;
  for (std::size_t i = 0; i < groups.size(); ++i) {
    const auto assembly = like_previous[i]    ? shapes.back()
                          : groups[i].empty() ? Assembly{.shape = {0}}
                                              : assemble(groups[i], layout);
    if (!assembly) return std::nullopt;
    shapes.push_back({.shape = assembly->shape});
  }
  return shapes;
}

/// The coarse layout only says which axis the rule is about. The other axes hold replicas.
std::vector<InferredLayout> follow_rule(InferredLayout coarse, Split rule, std::size_t dims) {
  if (rule.dim < 0) rule.dim += static_cast<int>(dims);
  const Split marker{Split::Kind::sliced, rule.cuts() ? rule.dim : 0};
  int marked = 0;
  for (auto& [size, split] : coarse.factors) {
    if (split.cuts() && split != marker) return {};
    marked += split.cuts() ? 1 : 0;
    if (split.cuts()) split = rule;
  }
  if (marked != 1 && !coarse.factors.empty()) return {};
  return {std::move(coarse)};
}

/// Into how many parts a layout cuts each dim.
std::map<int, int> parts_by_dim(const InferredLayout& layout) {
  std::map<int, int> parts;
  for (const auto& [size, split] : layout.factors) {
    if (split.cuts()) parts.try_emplace(split.dim, 1).first->second *= size;
  }
  return parts;
}

bool have_one_shape(const std::vector<Shard>& shards) {
  return std::ranges::all_of(
      shards, [&](const Shard& shard) { return shard.record->shape == shards[0].record->shape; });
}

/// Only the shapes that `fit` are refined and kept, since many ranks allow very many layouts.
template <typename Fits>
std::vector<ShapeClass> shape_classes(const ShardGroups& groups, LayoutSource source,
                                      AllowedSplits allowed, const std::optional<Split>& rule,
                                      Fits fit) {
  const auto first =
      std::ranges::find_if(groups, [](const auto& shards) { return !shards.empty(); });
  if (first == groups.end())
    return {{std::vector(groups.size(), Assembly{.shape = {0}}), {InferredLayout{}}}};
  const Shape& local = first->front().record->shape;
  allowed.means = allowed.means || (allowed.sums && element_count(local) <= kLargestMean);
  std::vector<bool> like_previous(groups.size());
  for (std::size_t i = 1; i < groups.size(); ++i)
    like_previous[i] = are_alike(groups[i], groups[i - 1]);
  std::vector<ShapeClass> found;
  std::size_t total = 0;
  const int ranks = count_positions(free_positions(*first, source));
  // Even shards make up the same shape in any order, so one misfit rules out all its reorderings.
  const bool even = !rule && std::ranges::all_of(groups, have_one_shape);
  std::set<std::map<int, int>> misfits;
  for (auto& coarse : coarse_layouts(ranks, std::max<std::size_t>(local.size(), rule ? 1 : 0))) {
    if (misfits.contains(parts_by_dim(coarse))) continue;
    coarse.source = source;
    auto layouts = rule ? follow_rule(coarse, *rule, local.size()) : std::vector{coarse};
    auto shapes =
        layouts.empty() ? std::nullopt : whole_shapes(groups, like_previous, layouts.front());
    if (!shapes) continue;
    if (!fit(*shapes)) {
      if (even) misfits.insert(parts_by_dim(coarse));
      continue;
    }
    if (!rule) layouts = refinements(coarse, local, allowed);
    total += layouts.size();
    if (total > kMaxInferredLayouts) throw TooManyLayouts();
    if (!layouts.empty()) found.push_back({std::move(*shapes), std::move(layouts)});
  }
  return found;
}

}  // namespace

std::vector<PairLayout> Aligner::possible_layouts(const TensorPair& pair, Search mode) const try {
  const TensorId& id = pair.reference->id;
  const bool activation = is_activation(id.role);
  // What the optimizer is handed is never a partial sum.
  const AllowedSplits allowed{
      .sums = (activation && is_floating(pair.reference->dtype())) || pair.may_be_partial,
      .means = pair.may_be_partial,
      .any_stride = activation};
  std::size_t dims = 0;
  for (const Shard& shard : pair.reference->shards)
    dims = std::max(dims, shard.record->shape.size());
  const bool by_sample = activation && pair.rows == nullptr && !is_list_item(pair);
  const auto batches = by_sample ? batch_layouts(samples_, dims) : std::vector<BatchLayout>(1);

  const auto ours = shape_classes(group(pair, true), LayoutSource::declared, allowed, std::nullopt,
                                  [](const auto&) { return true; });
  const auto fit = [&](const auto& shapes) {
    return std::ranges::any_of(batches, [&](const BatchLayout& batch) {
      return std::ranges::any_of(ours, [&](const ShapeClass& r) {
        return link(pair, batch, r.shapes, shapes).has_value();
      });
    });
  };
  std::vector<ShapeClass> theirs;
  if (mode == Search::diagnosis) {
    theirs = shape_classes(group(pair, false), LayoutSource::declared_cuts,
                           {true, true, activation}, std::nullopt, fit);
  } else {
    auto rule = rules_.layout(id);
    if (rule && rule->partial() && !activation) rule.reset();
    theirs = shape_classes(group(pair, false), rule ? LayoutSource::rule : LayoutSource::declared,
                           allowed, rule, fit);
  }

  std::vector<PairLayout> found;
  for (const BatchLayout& batch : batches) {
    for (const ShapeClass& r : ours) {
      for (const ShapeClass& c : theirs) {
        if (!link(pair, batch, r.shapes, c.shapes)) continue;
        for (const InferredLayout& reference : r.layouts) {
          for (const InferredLayout& candidate : c.layouts) {
            found.push_back({reference, candidate, batch});
            if (mode == Search::quick) return found;
            if (found.size() > kMaxInferredLayouts) throw TooManyLayouts();
          }
        }
      }
    }
  }
  return found;
} catch (const TooManyLayouts&) {
  throw TooManyLayouts(to_string(pair.reference->id));
}

}  // namespace ttrace
