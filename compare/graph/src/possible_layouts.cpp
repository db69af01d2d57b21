#include "graph/possible_layouts.h"

#include <algorithm>
#include <cmath>

#include "ttrace/limits.h"

namespace ttrace {
namespace {

constexpr int kMaxFusedParts = 4;
constexpr int kMaxQueriesPerGroup = 16;
constexpr int kMaxStride = 128;

/// Every way of picking one option for each factor.
std::vector<InferredLayout> combinations(const InferredLayout& base,
                                         const std::vector<std::vector<Split>>& options) {
  std::vector<InferredLayout> all = {base};
  for (std::size_t factor = 0; factor < options.size(); ++factor) {
    if (all.size() * options[factor].size() > kMaxInferredLayouts) throw TooManyLayouts();
    std::vector<InferredLayout> longer;
    for (const InferredLayout& inferred : all) {
      for (const Split& split : options[factor])
        longer.emplace_back(inferred).factors[factor].split = split;
    }
    all = std::move(longer);
  }
  return all;
}

std::vector<Split> cuts_of(int dim, std::int64_t extent, bool any_stride) {
  std::vector<Split> cuts = {{.kind = Split::Kind::sliced, .dim = dim}};
  if (any_stride) cuts.push_back({.kind = Split::Kind::zigzag, .dim = dim});
  for (int parts = 2; parts <= (any_stride ? kMaxStride : kMaxFusedParts); ++parts) {
    if (extent % parts == 0) {
      cuts.push_back(
          {Split::Kind::sliced, dim, std::vector<int>(static_cast<std::size_t>(parts), 1)});
    }
  }
  for (int queries = 2; queries <= kMaxQueriesPerGroup; ++queries) {
    if (extent % (queries + 2) == 0) cuts.push_back({Split::Kind::sliced, dim, {queries, 1, 1}});
  }
  return cuts;
}

/// Two neighbours that do the same are one larger axis. And a dim is cut twice only as context
/// and sequence parallelism do it, since other pairs amount to shuffling the shards.
bool is_needless(const InferredLayout& inferred) {
  const auto& factors = inferred.factors;
  for (std::size_t i = 0; i < factors.size(); ++i) {
    const Split& outer = factors[i].split;
    if (i + 1 < factors.size() && outer == factors[i + 1].split) return true;
    for (std::size_t j = i + 1; j < factors.size(); ++j) {
      const Split& inner = factors[j].split;
      if (!outer.cuts() || !inner.cuts() || outer.dim != inner.dim) continue;
      if (!outer.sections.empty() || inner != Split{Split::Kind::sliced, inner.dim}) return true;
    }
  }
  return false;
}

/// The ways of reading `count` ranks as a mesh of up to three axes, simplest first.
std::vector<std::vector<int>> meshes(int count) {
  if (count == 1) return {{}};
  std::vector<std::vector<int>> found = {{count}};
  for (int outer = 2; outer < count; ++outer) {
    if (count % outer == 0) found.push_back({outer, count / outer});
  }
  for (std::size_t i = 1, pairs = found.size(); i < pairs; ++i) {
    const int outer = found[i][0];
    const int rest = found[i][1];
    for (int middle = 2; middle < rest; ++middle) {
      if (rest % middle == 0) found.push_back({outer, middle, rest / middle});
    }
  }
  return found;
}

}  // namespace

std::vector<InferredLayout> coarse_layouts(int count, std::size_t dims) {
  std::vector<Split> choices = {Split{}};
  for (std::size_t dim = dims; dim-- > 0;)
    choices.push_back({Split::Kind::sliced, static_cast<int>(dim)});
  const auto shapes = meshes(count);
  double total = 0;
  for (const auto& mesh : shapes) total += std::pow(choices.size(), mesh.size());
  if (total > kMaxInferredLayouts || total * count > kMaxPlacements) throw TooManyLayouts();
  std::vector<InferredLayout> all;
  for (const auto& mesh : shapes) {
    InferredLayout base;
    for (const int size : mesh) base.factors.push_back({.size = size});
    for (InferredLayout& inferred : combinations(base, std::vector(mesh.size(), choices)))
      all.push_back(std::move(inferred));
  }
  return all;
}

std::vector<InferredLayout> refinements(const InferredLayout& coarse, const Shape& local,
                                        AllowedSplits allowed) {
  std::vector<Split> wholes = {Split{}};
  if (allowed.sums) wholes.push_back({.kind = Split::Kind::sum});
  if (allowed.means) wholes.push_back({.kind = Split::Kind::mean});
  std::vector<std::vector<Split>> options;
  for (const auto& [size, split] : coarse.factors) {
    options.push_back(
        split.cuts()
            ? cuts_of(split.dim, local.at(static_cast<std::size_t>(split.dim)), allowed.any_stride)
            : wholes);
  }
  auto all = combinations(coarse, options);
  std::erase_if(all, is_needless);
  return all;
}

}  // namespace ttrace
