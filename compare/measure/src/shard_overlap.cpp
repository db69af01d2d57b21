#include "shard_overlap.h"

#include <algorithm>

namespace ttrace {
namespace {

/// As many elements as stay in the cache between being compared and being hashed.
constexpr std::int64_t kLongestRun = 1 << 15;
constexpr std::size_t kFewTiles = 8;

/// Hashes each block of a stored shard as its last element is read, when it is in the cache.
class BlockHasher {
 public:
  /// Each process may read a copy of its own, and so must hash all that it has
  /// `touched`.
  BlockHasher(const Shard& shard, bool touched)
      : shard_(shard),
        touched_(touched),
        size_(static_cast<std::int64_t>(size_of(shard.record->dtype))),
        bytes_(shard.record->bytes()) {}

  void has_read(std::int64_t first, std::int64_t count) const {
    const auto begin = first * size_ / kChecksumBlock * kChecksumBlock;
    const auto last = (first + count) * size_;
    const auto end = touched_ || last == bytes_ ? last : last / kChecksumBlock * kChecksumBlock;
    if (begin < end && !shard_.derived) shard_.file->hash_blocks(*shard_.record, {begin, end});
  }

 private:
  const Shard& shard_;
  bool touched_;
  std::int64_t size_;
  std::int64_t bytes_;
};

/// Finds the tiles of an assembly that reach into a range of its flattened whole.
class TileIndex {
 public:
  explicit TileIndex(const Assembly& assembly) {
    const Tile whole = whole_tile(assembly.shape);
    const Box box = common_box(assembly.shape, assembly.shape);
    for (const Tile& tile : assembly.tiles)
      hulls_.emplace_back(TileIntersection(whole, tile, assembly.shape, box).hull(), &tile);
    std::ranges::sort(hulls_);
    for (const auto& [hull, tile] : hulls_)
      farthest_.push_back(std::max(hull.end, farthest_.empty() ? 0 : farthest_.back()));
  }

  template <typename Visit>
  void near(Slice range, Visit visit) const {
    auto i = static_cast<std::size_t>(std::ranges::upper_bound(farthest_, range.begin) -
                                      farthest_.begin());
    for (; i < hulls_.size() && hulls_[i].first.begin < range.end; ++i) visit(*hulls_[i].second);
  }

 private:
  std::vector<std::pair<Slice, const Tile*>> hulls_;
  std::vector<std::int64_t> farthest_;  ///< The greatest end up to each.
};

}  // namespace

std::vector<ShardOverlap> find_overlaps(const Alignment& alignment, std::size_t reference_replica,
                                        std::size_t candidate_replica, bool probe) {
  std::vector<ShardOverlap> overlaps;
  std::map<std::size_t, TileIndex> indices;
  for (const auto& link : alignment.links) {
    const Assembly& whole = alignment.reference[link.reference];
    for (const Tile& c : alignment.candidate[link.candidate].tiles) {
      for (const Box& box : link.boxes) {
        const auto intersect = [&](const Tile& r) {
          TileIntersection elements(r, c, whole.shape, box, probe);
          if (elements.hull().size() == 0) return;
          overlaps.push_back({&r.replica(reference_replica), &c.replica(candidate_replica),
                              link.reference, std::move(elements)});
        };
        if (whole.tiles.size() <= kFewTiles) {
          std::ranges::for_each(whole.tiles, intersect);
          continue;
        }
        const TileIndex& index = indices.try_emplace(link.reference, whole).first->second;
        index.near(TileIntersection(whole_tile(whole.shape), c, whole.shape, box).hull(),
                   intersect);
      }
    }
  }
  return overlaps;
}

OverlapShards::OverlapShards(const ShardOverlap& overlap, const MeasureOptions& options) {
  for (const Term& term : overlap.reference->terms) reference.push_back(&term.shard);
  for (const Term& term : overlap.candidate->terms) candidate.push_back(&term.shard);
  const auto& ours = reference.front()->moments;
  const auto& theirs = candidate.front()->moments;
  for (; options.agreement && moments < ours.size(); ++moments) {
    if (ours.at(moments) == nullptr || theirs.at(moments) == nullptr) break;
    reference.push_back(ours.at(moments));
    candidate.push_back(theirs.at(moments));
  }
}

RunTotal compare_overlap(const ShardOverlap& overlap, Slice window, const MeasureOptions& options,
                         std::int64_t row_length, std::span<Sums> rows, const Executor& executor) {
  const OverlapShards sources(overlap, options);
  const auto addends = [&](const ShardSum& sum, double scale) {
    std::vector<Addend> all;
    for (const Term& term : sum.terms)
      all.push_back({term.shard.local_values(), term.weight * scale});
    return all;
  };
  const auto ours = addends(*overlap.reference, 1);
  const auto theirs = addends(*overlap.candidate, options.scale);
  std::vector<MomentPair> moments;
  for (std::size_t i = 0; i < sources.moments; ++i) {
    moments.push_back({sources.reference[ours.size() + i]->local_values(),
                       sources.candidate[theirs.size() + i]->local_values(),
                       i == 0 ? options.moment_scale : 1,
                       options.agreement.value_or(0) * static_cast<double>(i + 1)});
  }
  Operands operands{ours, theirs, moments};
  if (options.round_reference) operands.round_reference = theirs.front().values.dtype;
  operands.fill_limit = options.fill_limit;

  // The shards of a sum, and their moments, all store the same range.
  const auto our_start = sources.reference.front()->record->range.begin;
  const auto their_start = sources.candidate.front()->record->range.begin;
  const auto hashers = [&](const std::vector<const Shard*>& shards) {
    std::vector<BlockHasher> all;
    for (const Shard* shard : shards) {
      if (shard->file->has_values() && !options.probe)
        all.emplace_back(*shard, executor.communicator().size() > 1);
    }
    return all;
  };
  const auto our_hashers = hashers(sources.reference);
  const auto their_hashers = hashers(sources.candidate);
  RunTotal total;
  std::int64_t unannounced = 0;
  const auto announce = [&] {
    for (const auto* side : {&sources.reference, &sources.candidate}) {
      for (const Shard* shard : *side)
        announce_read(unannounced * static_cast<std::int64_t>(size_of(shard->record->dtype)));
    }
    unannounced = 0;
  };
  overlap.elements.visit(window, [&](const ElementRun& o) {
    for (std::int64_t done = 0; done < o.size; done += kLongestRun) {
      const auto row = options.probe ? 0 : (o.whole + done) / row_length;
      const RowRun run{o.reference + done - our_start, o.candidate + done - their_start,
                       std::min(kLongestRun, o.size - done),
                       options.probe ? kLongestRun : row_length,
                       options.probe ? 0 : o.whole + done - (row * row_length)};
      const RunTotal part =
          add_row_differences(operands, run, rows.subspan(static_cast<std::size_t>(row)));
      for (const BlockHasher& hasher : our_hashers) hasher.has_read(run.reference, run.size);
      for (const BlockHasher& hasher : their_hashers) hasher.has_read(run.candidate, run.size);
      total.sums += part.sums;
      total.count += part.count;
      unannounced += run.size;
      if (unannounced > 32 * kLongestRun) announce();
    }
  });
  announce();
  return total;
}

}  // namespace ttrace
