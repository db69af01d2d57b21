#include "align/aligner.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

namespace ttrace {
namespace {

/// A module that a microbatch did not call leaves an empty tensor there.
std::optional<std::vector<Assembly>> assemble_all(const std::vector<std::vector<Shard>>& groups,
                                                  const InferredLayout& layout) {
  std::vector<Assembly> assemblies;
  for (const auto& shards : groups) {
    auto assembly = shards.empty() ? Assembly{.shape = {0}} : assemble(shards, layout);
    if (!assembly) return std::nullopt;
    assemblies.push_back(std::move(*assembly));
  }
  return assemblies;
}

/// Replicas that are each too small by their number also add up to the reference.
bool sums_equal_terms(const std::vector<Assembly>& assemblies) {
  for (const Assembly& assembly : assemblies) {
    for (const Tile& tile : assembly.tiles) {
      const auto& terms = tile.replicas.front().terms;
      const auto differs = [&](const Term& t) {
        return t.shard.record->checksum != terms[0].shard.record->checksum;
      };
      if (std::ranges::any_of(terms, differs)) return false;
    }
  }
  return true;
}

bool differ_in_one_dim(const Shape& a, const Shape& b) {
  if (a.size() != b.size()) return false;
  int differing = 0;
  for (std::size_t dim = 0; dim < a.size(); ++dim) differing += a[dim] != b[dim] ? 1 : 0;
  return differing == 1;
}

}  // namespace

Aligner::Groups Aligner::group(const TensorPair& pair, bool of_reference) const {
  const Tensor& tensor = *(of_reference ? pair.reference : pair.candidate);
  if (!is_activation(tensor.id.role)) return {tensor.shards};
  if (pair.rows != nullptr) return pair.rows->group(tensor, of_reference);
  if (!of_reference && is_list_item(pair)) return list_items_.at(pair.reference).groups;
  return (of_reference ? samples_.reference : samples_.candidate).group(tensor);
}

std::optional<Alignment> Aligner::link(const TensorPair& pair, const BatchLayout& batch,
                                       std::vector<Assembly> reference,
                                       std::vector<Assembly> candidate) const {
  if (pair.rows != nullptr) return pair.rows->pair(reference, candidate);
  if (is_list_item(pair))
    return pair_in_order(std::move(reference), std::move(candidate), known_.paddings);
  if (is_activation(pair.reference->id.role)) {
    return pair_microbatches(samples_, batch, std::move(reference), std::move(candidate),
                             known_.paddings);
  }
  const Shape& ours = reference.front().shape;
  const Shape& theirs = candidate.front().shape;
  if (ours != theirs && !(pair.may_be_padded && differ_in_one_dim(ours, theirs)))
    return std::nullopt;
  return Alignment::of(std::move(reference.front()), std::move(candidate.front()));
}

std::optional<Alignment> Aligner::align(const TensorPair& pair, const PairLayout& layout) const {
  auto reference = assemble_all(group(pair, true), layout.reference);
  auto candidate = assemble_all(group(pair, false), layout.candidate);
  if (!reference || !candidate) return std::nullopt;
  if (layout.candidate.partial() && layout.candidate.source != LayoutSource::rule &&
      !pair.may_be_partial && !is_backward(pair.reference->id.role) &&
      !layout.reference.partial() && sums_equal_terms(*candidate)) {
    return std::nullopt;
  }
  return link(pair, layout.batch, std::move(*reference), std::move(*candidate));
}

std::optional<Comparison> Aligner::compare(const TensorPair& pair, const PairLayout& layout) const {
  auto alignment = align(pair, layout);
  if (!alignment) return std::nullopt;
  return compare_aligned(executor_, pair, std::move(*alignment), layout);
}

std::string Aligner::label(const TensorPair& pair, const PairLayout& layout) const {
  std::vector<std::string> parts;
  const bool by_rule = layout.candidate.source == LayoutSource::rule;
  for (const auto& [size, split] : layout.candidate.factors) {
    parts.push_back(
        fmt::format("{} over {} ({})", to_string(split), size, by_rule ? "rule" : "inferred"));
  }
  const RecordView& record = *pair.candidate->shards.front().record;
  for (const auto& [at, split] : by_rule ? Layout() : record.layout)
    parts.push_back(fmt::format("{} over {} (declared)", to_string(split), at.axis));
  if (record.flat) parts.emplace_back("flat ranges (declared)");
  if (pair.rows != nullptr) {
    parts.emplace_back("chosen rows (inferred)");
  } else if (is_list_item(pair)) {
    parts.emplace_back("an item of a list by sample (inferred)");
  } else if (is_activation(record.id.role) && !samples_.same_microbatches) {
    const bool has_dim = layout.batch.kind <= BatchLayout::Kind::concatenated;
    parts.push_back(has_dim ? fmt::format("batch on dim {} (inferred)", layout.batch.dim)
                            : "no batch dim (inferred)");
  }
  return parts.empty() ? "whole" : fmt::format("{}", fmt::join(parts, ", "));
}

}  // namespace ttrace
