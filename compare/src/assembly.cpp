#include "assembly.h"

#include <algorithm>
#include <array>
#include <set>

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

Layout full_layout(const Shard& shard, const Layout& common, const Guess& guess, int position) {
  Layout layout(guess.factors.size());
  for (std::size_t i = layout.size(); i-- > 0;) {
    const auto& [size, split] = guess.factors[i];
    layout[i] = {{"", position % size, size}, split};
    position /= size;
  }
  for (const Placement& placement : shard.record->layout) {
    if (guess.trust != Trust::nothing && !is_replicated(placement) &&
        std::ranges::count(common, placement) == 0)
      layout.push_back(placement);
  }
  std::erase_if(layout, is_replicated);
  return layout;
}

bool same_values(const Piece& a, const Piece& b) {
  const auto key = [](const Term& term) {
    const auto sum = [](const Shard* guide) {
      return guide != nullptr ? guide->record->checksum : 0;
    };
    return std::tuple(term.shard.record->checksum, term.shard.record->dtype, term.weight,
                      sum(term.shard.guides[0]), sum(term.shard.guides[1]));
  };
  return std::ranges::equal(a.terms, b.terms, {}, key, key);
}

void add_version(Slot& slot, Piece piece) {
  const auto known =
      std::ranges::find_if(slot.versions, [&](const Piece& p) { return same_values(p, piece); });
  if (known == slot.versions.end()) {
    slot.versions.push_back(std::move(piece));
  } else {
    std::ranges::copy(piece.holders, std::back_inserter(known->holders));
  }
}

/// Flat ranges must cover each region, as the regions cover the whole.
bool covers_regions(const Assembly& assembly) {
  std::map<Region, std::vector<Slice>> ranges;
  for (const Slot& slot : assembly.slots) ranges[slot.region].push_back(slot.flat);
  return std::ranges::none_of(ranges, [](const auto& entry) {
    return first_gap(entry.second, element_count(shape_of(entry.first))).has_value();
  });
}

}  // namespace

bool Guess::partial() const {
  return std::ranges::any_of(factors, [](const Factor& factor) { return factor.split.partial(); });
}

std::map<int, int> free_positions(std::span<const Shard> shards, Trust trust) {
  std::map<std::vector<int>, std::set<int>> groups;
  for (const Shard& shard : shards) {
    std::vector<int> coordinates;
    for (const Placement& placement : shard.record->layout) {
      const bool trusted =
          trust == Trust::all || (trust != Trust::nothing && !is_replicated(placement));
      if (trusted) coordinates.push_back(placement.at.index);
    }
    groups[coordinates].insert(shard.lane);
  }
  std::map<int, int> positions;
  for (const auto& [coordinates, lanes] : groups) {
    int position = 0;
    for (const int lane : lanes) positions[lane] = position++;
  }
  return positions;
}

int count_positions(const std::map<int, int>& positions) {
  int count = 1;
  for (const auto& [lane, position] : positions) count = std::max(count, position + 1);
  return count;
}

void Piece::add(const Piece& other, double weight) {
  for (const Term& term : other.terms) terms.push_back({term.shard, term.weight * weight});
  std::ranges::copy(other.holders, std::back_inserter(holders));
}

void Piece::read(std::int64_t index, double scale, std::span<double> out) const {
  for (const Term& term : terms)
    expect_reading(static_cast<std::int64_t>(out.size() * size_of(term.shard.record->dtype)));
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

std::size_t Assembly::copies() const {
  std::size_t most = 1;
  for (const Slot& slot : slots) most = std::max(most, slot.versions.size());
  return most;
}

std::optional<Assembly> assemble(std::span<const Shard> shards, const Guess& guess) {
  auto positions = guess.positions;
  if (positions.empty() && !guess.factors.empty()) positions = free_positions(shards, guess.trust);
  const Layout common = common_placements(shards);
  std::vector<LocalShape> locals;
  locals.reserve(shards.size());
  for (const Shard& shard : shards) {
    const int position = guess.factors.empty() ? 0 : positions[shard.lane];
    locals.push_back({full_layout(shard, common, guess, position), shard.record->shape});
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
    Slot& slot = assembly.slots.emplace_back(Slot{.region = place.first, .flat = place.second});
    const std::size_t sums = part.begin()->second.size();
    const auto complete = [&](const auto& entry) { return entry.second.size() == sums; };
    if (part.size() != terms_per_sum || !std::ranges::all_of(part, complete)) return std::nullopt;
    for (std::size_t k = 0; k < sums; ++k) {
      Piece piece;
      for (const auto& [position, terms] : part) {
        piece.terms.push_back(terms[k]);
        piece.holders.push_back(terms[k].shard);
      }
      add_version(slot, std::move(piece));
    }
  }
  std::set<Region> held;
  for (const Slot& slot : assembly.slots) held.insert(slot.region);
  const auto is_held = [&](const Region& r) {
    return held.contains(r) || element_count(shape_of(r)) == 0;
  };
  if (!covers_regions(assembly) || !std::ranges::all_of(tiling->regions, is_held))
    return std::nullopt;
  return assembly;
}

std::optional<Assembly> merge(std::span<const Assembly> parts, std::span<const double> weights) {
  Assembly merged = parts.front();
  std::size_t copies = 1;
  for (const Assembly& part : parts) {
    const bool alike =
        std::ranges::equal(part.slots, merged.slots, {}, &Slot::region, &Slot::region);
    if (part.shape != merged.shape || !alike) return std::nullopt;
    copies = std::max(copies, part.copies());
  }
  for (std::size_t s = 0; s < merged.slots.size(); ++s) {
    Slot& slot = merged.slots[s];
    slot.versions.clear();
    for (std::size_t copy = 0; copy < copies; ++copy) {
      Piece sum;
      for (std::size_t p = 0; p < parts.size(); ++p) {
        const Piece& piece = parts[p].slots[s].version(copy);
        if (weights.empty()) {
          add_version(slot, piece);
        } else {
          sum.add(piece, weights[p]);
        }
      }
      if (!weights.empty()) add_version(slot, std::move(sum));
    }
  }
  return merged;
}

}  // namespace ttrace
