#include "graph/assembly.h"

#include <algorithm>
#include <array>
#include <set>

#include "ttrace/difference.h"

namespace ttrace {
namespace {

bool is_replicated(const Placement& placement) {
  return placement.split.kind == Split::Kind::replicated;
}

/// The declared placements that do not tell these shards apart. An activation's axis on which they
/// all stand alike is a data-parallel one, which the sample map has dealt with.
Layout common_placements(std::span<const Shard> shards) {
  if (shards.empty() || !is_activation(shards.front().record->id.role)) return {};
  Layout common = shards.front().record->layout;
  std::erase_if(common, [&](const Placement& placement) {
    return std::ranges::any_of(shards, [&](const Shard& shard) {
      return std::ranges::count(shard.record->layout, placement) == 0;
    });
  });
  return common;
}

Layout full_layout(const Shard& shard, const Layout& common, const InferredLayout& inferred,
                   int position) {
  Layout layout(inferred.factors.size());
  for (std::size_t i = layout.size(); i-- > 0;) {
    const auto& [size, split] = inferred.factors[i];
    layout[i] = {{"", position % size, size}, split};
    position /= size;
  }
  for (const Placement& placement : shard.record->layout) {
    if (inferred.source != LayoutSource::rule && !is_replicated(placement) &&
        std::ranges::count(common, placement) == 0)
      layout.push_back(placement);
  }
  std::erase_if(layout, is_replicated);
  return layout;
}

bool same_values(const ShardSum& a, const ShardSum& b) {
  const auto key = [](const Term& term) {
    const auto sum = [](const Shard* moment) {
      return moment != nullptr ? moment->record->checksum : 0;
    };
    return std::tuple(term.shard.record->checksum, term.shard.record->dtype, term.weight,
                      sum(term.shard.moments[0]), sum(term.shard.moments[1]));
  };
  return std::ranges::equal(a.terms, b.terms, {}, key, key);
}

void add_replica(Tile& tile, ShardSum sum) {
  const auto known =
      std::ranges::find_if(tile.replicas, [&](const ShardSum& p) { return same_values(p, sum); });
  if (known == tile.replicas.end()) {
    tile.replicas.push_back(std::move(sum));
  } else {
    std::ranges::copy(sum.holders, std::back_inserter(known->holders));
  }
}

/// Flat ranges must cover each region, as the regions cover the whole.
bool covers_regions(const Assembly& assembly) {
  std::map<Region, std::vector<Slice>> ranges;
  for (const Tile& tile : assembly.tiles) ranges[tile.region].push_back(tile.flat);
  return std::ranges::none_of(ranges, [](const auto& entry) {
    return first_gap(entry.second, element_count(shape_of(entry.first))).has_value();
  });
}

}  // namespace

bool InferredLayout::partial() const {
  return std::ranges::any_of(factors, [](const Factor& factor) { return factor.split.partial(); });
}

std::map<int, int> free_positions(std::span<const Shard> shards, LayoutSource source) {
  std::map<std::vector<int>, std::set<int>> groups;
  for (const Shard& shard : shards) {
    std::vector<int> coordinates;
    for (const Placement& placement : shard.record->layout) {
      const bool trusted = source == LayoutSource::declared ||
                           (source != LayoutSource::rule && !is_replicated(placement));
      if (trusted) coordinates.push_back(placement.at.index);
    }
    groups[coordinates].insert(shard.stage_rank);
  }
  std::map<int, int> positions;
  for (const auto& [coordinates, stage_ranks] : groups) {
    int position = 0;
    for (const int stage_rank : stage_ranks) positions[stage_rank] = position++;
  }
  return positions;
}

int count_positions(const std::map<int, int>& positions) {
  int count = 1;
  for (const auto& [stage_rank, position] : positions) count = std::max(count, position + 1);
  return count;
}

void ShardSum::add(const ShardSum& other, double weight) {
  for (const Term& term : other.terms) terms.push_back({term.shard, term.weight * weight});
  std::ranges::copy(other.holders, std::back_inserter(holders));
}

void ShardSum::read(std::int64_t index, double scale, std::span<double> out) const {
  for (const Term& term : terms)
    announce_read(static_cast<std::int64_t>(out.size() * size_of(term.shard.record->dtype)));
  widen(terms.front().shard.at(index), out);
  if (const double factor = terms.front().weight * scale; factor != 1) {
    for (double& value : out) value *= factor;
  }
  std::array<double, 512> part;  // NOLINT(*-member-init): filled before it is read
  for (const Term& term : std::span(terms).subspan(1)) {
    for (std::size_t done = 0; done < out.size(); done += part.size()) {
      const auto count = std::min(part.size(), out.size() - done);
      widen(term.shard.at(index + static_cast<std::int64_t>(done)), {part.data(), count});
      for (std::size_t i = 0; i < count; ++i) out[done + i] += part[i] * term.weight * scale;
    }
  }
}

std::size_t Assembly::replica_count() const {
  std::size_t most = 1;
  for (const Tile& tile : tiles) most = std::max(most, tile.replicas.size());
  return most;
}

std::size_t most_replicas(const std::vector<Assembly>& assemblies) {
  std::size_t most = 1;
  for (const Assembly& assembly : assemblies) most = std::max(most, assembly.replica_count());
  return most;
}

std::optional<Assembly> assemble(std::span<const Shard> shards, const InferredLayout& inferred) {
  auto positions = inferred.positions;
  if (positions.empty() && !inferred.factors.empty())
    positions = free_positions(shards, inferred.source);
  const Layout common = common_placements(shards);
  std::vector<LocalShape> locals;
  locals.reserve(shards.size());
  for (const Shard& shard : shards) {
    const int position = inferred.factors.empty() ? 0 : positions[shard.stage_rank];
    locals.push_back({full_layout(shard, common, inferred, position), shard.record->shape});
  }
  auto tiling = tile(locals);
  if (!tiling) return std::nullopt;

  // The k-th shard at each position of a partial axis joins the k-th sum.
  std::map<std::pair<Region, Slice>, std::map<std::vector<int>, std::vector<Term>>> parts;
  std::size_t terms_per_sum = 1;
  for (std::size_t i = 0; i < shards.size(); ++i) {
    std::vector<int> position;
    double weight = 1 / shards[i].record->scale.value_or(1);
    terms_per_sum = 1;
    for (const auto& [at, split] : locals[i].layout) {
      if (!split.partial()) continue;
      position.push_back(at.index);
      terms_per_sum *= static_cast<std::size_t>(at.size);
      if (split.kind == Split::Kind::mean) weight /= at.size;
    }
    if (shards[i].record->stored().size() == 0) continue;
    parts[{tiling->regions[i], shards[i].record->stored()}][position].push_back(
        {shards[i], weight});
  }

  Assembly assembly{.shape = std::move(tiling->whole)};
  for (const auto& [place, part] : parts) {
    Tile& tile = assembly.tiles.emplace_back(Tile{.region = place.first, .flat = place.second});
    const std::size_t sums = part.begin()->second.size();
    const auto complete = [&](const auto& entry) { return entry.second.size() == sums; };
    if (part.size() != terms_per_sum || !std::ranges::all_of(part, complete)) return std::nullopt;
    for (std::size_t k = 0; k < sums; ++k) {
      ShardSum sum;
      for (const auto& [position, terms] : part) {
        sum.terms.push_back(terms[k]);
        sum.holders.push_back(terms[k].shard);
      }
      add_replica(tile, std::move(sum));
    }
  }
  std::set<Region> held;
  for (const Tile& tile : assembly.tiles) held.insert(tile.region);
  const auto is_held = [&](const Region& r) {
    return held.contains(r) || element_count(shape_of(r)) == 0;
  };
  if (!covers_regions(assembly) || !std::ranges::all_of(tiling->regions, is_held))
    return std::nullopt;
  return assembly;
}

std::optional<Assembly> merge(std::span<const Assembly> parts, std::span<const double> weights) {
  Assembly merged = parts.front();
  std::size_t replicas = 1;
  for (const Assembly& part : parts) {
    const bool alike =
        std::ranges::equal(part.tiles, merged.tiles, {}, &Tile::region, &Tile::region);
    if (part.shape != merged.shape || !alike) return std::nullopt;
    replicas = std::max(replicas, part.replica_count());
  }
  for (std::size_t s = 0; s < merged.tiles.size(); ++s) {
    Tile& tile = merged.tiles[s];
    tile.replicas.clear();
    for (std::size_t replica = 0; replica < replicas; ++replica) {
      ShardSum sum;
      for (std::size_t p = 0; p < parts.size(); ++p) {
        const ShardSum& part = parts[p].tiles[s].replica(replica);
        if (weights.empty()) {
          add_replica(tile, part);
        } else {
          sum.add(part, weights[p]);
        }
      }
      if (!weights.empty()) add_replica(tile, std::move(sum));
    }
  }
  return merged;
}

}  // namespace ttrace
