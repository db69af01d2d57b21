// The right values in the wrong place: another shard's, microbatch's, step's or layer's.
#include <algorithm>
#include <cmath>

#include "causes/causes.h"
#include "measure/scan.h"

namespace ttrace {
namespace {

constexpr std::size_t kMaxPermuted = 16;
constexpr int kMaxOtherLayers = 64;

/// For each tile, the tile whose values fit there best. Empty if that is no permutation.
std::vector<std::size_t> best_order(const Symptom& symptom) {
  const auto& assemblies = symptom.alignment.candidate;
  const std::size_t count = assemblies.empty() ? 0 : assemblies.front().tiles.size();
  const auto interchangeable = [&](const Assembly& assembly) {
    return assembly.tiles.size() == count &&
           std::ranges::all_of(assembly.tiles, [&](const Tile& tile) {
             return shape_of(tile.region) == shape_of(assembly.tiles[0].region) &&
                    tile.flat == assembly.tiles[0].flat;
           });
  };
  if (count < 2 || count > kMaxPermuted || !std::ranges::all_of(assemblies, interchangeable))
    return {};
  std::vector<std::size_t> order;
  for (std::size_t place = 0; place < count; ++place) {
    std::vector<double> errors;
    for (std::size_t source = 0; source < count; ++source) {
      Alignment trial = symptom.alignment;
      for (Assembly& assembly : trial.candidate) {
        assembly.tiles = {{assembly.tiles[place].region, assembly.tiles[place].flat,
                           assembly.tiles[source].replicas}};
      }
      errors.push_back(
          measure(symptom.in.executor, trial, symptom.pair.options).front().statistics.error);
    }
    order.push_back(static_cast<std::size_t>(std::ranges::min_element(errors) - errors.begin()));
  }
  return std::set(order.begin(), order.end()).size() == count ? order : std::vector<std::size_t>();
}

/// The reference's microbatch that the worst one matches instead.
std::optional<std::size_t> other_microbatch(const Symptom& symptom) {
  const Alignment& all = symptom.alignment;
  const auto link = std::ranges::find(all.links, symptom.comparison.replicas.front().worst_part,
                                      &Alignment::Link::reference);
  for (std::size_t other = 0; link != all.links.end() && other < all.reference.size(); ++other) {
    if (other != link->reference &&
        all.reference[other].shape == all.reference[link->reference].shape &&
        symptom.matches_as(
            {{all.reference[other]}, {all.candidate[link->candidate]}, {{0, 0, link->boxes}}}))
      return other;
  }
  return std::nullopt;
}

bool repeats_previous_step(const Symptom& symptom) {
  const Tensor& now = *symptom.pair.candidate;
  TensorId id = now.id;
  --id.step;
  const Correspondence* previous = symptom.in.previous;
  const Tensor* before = previous != nullptr ? previous->candidate.find(id) : nullptr;
  const auto sum = [](const Shard& shard) { return shard.record->checksum; };
  return before != nullptr && std::ranges::equal(before->shards, now.shards, {}, sum, sum);
}

/// The same activation of another layer, if that is what the candidate has here.
const Tensor* other_layer(const Symptom& symptom) {
  if (!is_activation(symptom.id.role)) return nullptr;
  const std::string kind = kind_of(to_string(symptom.id));
  int tried = 0;
  for (const Tensor* other : symptom.in.reference.tensors()) {
    if (other == symptom.pair.reference || kind_of(to_string(other->id)) != kind ||
        !other->missing().empty())
      continue;
    if (++tried > kMaxOtherLayers) break;
    TensorPair pair = symptom.pair;
    pair.reference = other;
    // Neighbouring layers are alike anyway.
    if (symptom.is_explained_by(symptom.in.aligner.compare(pair, symptom.result.layout()), 0.125))
      return other;
  }
  return nullptr;
}

}  // namespace

std::optional<Explanation> test_permuted(const Symptom& symptom) {
  const Statistics& s = symptom.s;
  const bool given = symptom.id.role == Role::weight || symptom.id.role == Role::buffer;
  if (given && s.error > 0.1 &&
      std::abs(s.candidate_norm - s.reference_norm) < 1e-6 * s.reference_norm) {
    return {{Cause::permuted, Evidence{"permuted-weight"}}};
  }
  const auto order = best_order(symptom);
  if (order.empty()) return std::nullopt;
  Alignment reordered = symptom.alignment;
  for (std::size_t part = 0; part < reordered.candidate.size(); ++part) {
    for (std::size_t place = 0; place < order.size(); ++place) {
      reordered.candidate[part].tiles[place].replicas =
          symptom.alignment.candidate[part].tiles[order[place]].replicas;
    }
  }
  if (!symptom.matches_as(std::move(reordered))) return std::nullopt;
  return {{Cause::permuted,
           Evidence{"permuted-shards", {{"tensor", symptom.id}, {"ranks", symptom.ranks}}}}};
}

std::optional<Explanation> test_stale(const Symptom& symptom) {
  const TensorId& id = symptom.id;
  if (symptom.s.error < 0.05 || !is_floating(symptom.pair.reference->dtype())) return std::nullopt;
  if (const auto other = other_microbatch(symptom))
    return {{Cause::stale, Evidence{"stale-microbatch", {{"tensor", id}, {"microbatch", *other}}}}};
  if (repeats_previous_step(symptom))
    return {{Cause::stale, Evidence{"stale-step", {{"tensor", id}}}}};
  if (const Tensor* other = other_layer(symptom))
    return {{Cause::stale, Evidence{"stale-layer", {{"tensor", id}, {"other", other->id}}}}};
  return std::nullopt;
}

std::optional<Explanation> test_repeated_shard(const Symptom& symptom) {
  const auto sum = [](const Tile& tile) {
    return tile.replicas.front().terms.front().shard.record->checksum;
  };
  const auto repeats = [&](const Assembly& assembly) {
    const auto& tiles = assembly.tiles;
    return tiles.size() > 1 &&
           std::ranges::count(tiles, sum(tiles.front()), sum) == std::ssize(tiles);
  };
  const Tensor& theirs = *symptom.pair.candidate;
  const auto& assemblies = symptom.alignment.candidate;
  if (assemblies.empty() || !std::ranges::all_of(assemblies, repeats) ||
      is_constant(symptom.in.executor, theirs))
    return std::nullopt;
  return {{symptom.id.role == Role::weight ? Cause::repeated_shard : Cause::localized,
           Evidence{"repeated-shard", {{"ranks", theirs.ranks()}, {"tensor", symptom.id}}}}};
}

}  // namespace ttrace
