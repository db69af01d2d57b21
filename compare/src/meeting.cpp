#include "meeting.h"

#include <algorithm>

#include "crew.h"

namespace ttrace {
namespace {

/// As many elements as stay in the cache between being compared and being hashed.
constexpr std::int64_t kLongestRun = 1 << 15;
constexpr std::size_t kFewSlots = 8;

/// Hashes each block of a stored shard as its last element is read, when it is in the cache.
class Hasher {
 public:
  /// Each member of a communicator may read a copy of its own, and so must hash all that it has
  /// `touched`.
  Hasher(const Shard& shard, bool touched)
      : shard_(shard),
        touched_(touched),
        size_(static_cast<std::int64_t>(size_of(shard.record->dtype))),
        bytes_(shard.record->bytes()) {}

  void has_read(std::int64_t first, std::int64_t count) const {
    const auto begin = first * size_ / kChecksumBlock * kChecksumBlock;
    const auto last = (first + count) * size_;
    const auto end = touched_ || last == bytes_ ? last : last / kChecksumBlock * kChecksumBlock;
    if (begin < end) shard_.file->hash_blocks(*shard_.record, {begin, end});
  }

 private:
  const Shard& shard_;
  bool touched_;
  std::int64_t size_;
  std::int64_t bytes_;
};

/// Finds the slots of an assembly that reach into a range of its flattened whole.
class SlotIndex {
 public:
  explicit SlotIndex(const Assembly& assembly) {
    const Slot whole = whole_slot(assembly.shape);
    const Box box = common_box(assembly.shape, assembly.shape);
    for (const Slot& slot : assembly.slots)
      hulls_.emplace_back(Walk(whole, slot, assembly.shape, box).hull(), &slot);
    std::ranges::sort(hulls_);
    for (const auto& [hull, slot] : hulls_)
      farthest_.push_back(std::max(hull.end, farthest_.empty() ? 0 : farthest_.back()));
  }

  template <typename Visit>
  void near(Slice range, Visit visit) const {
    auto i = static_cast<std::size_t>(std::ranges::upper_bound(farthest_, range.begin) -
                                      farthest_.begin());
    for (; i < hulls_.size() && hulls_[i].first.begin < range.end; ++i) visit(*hulls_[i].second);
  }

 private:
  std::vector<std::pair<Slice, const Slot*>> hulls_;
  std::vector<std::int64_t> farthest_;  ///< The greatest end up to each.
};

}  // namespace

std::vector<Meeting> find_meetings(const Alignment& alignment, std::size_t reference_copy,
                                   std::size_t candidate_copy, bool probe) {
  std::vector<Meeting> meetings;
  std::map<std::size_t, SlotIndex> indices;
  for (const auto& link : alignment.links) {
    const Assembly& whole = alignment.reference[link.reference];
    for (const Slot& c : alignment.candidate[link.candidate].slots) {
      for (const Box& box : link.boxes) {
        const auto meet = [&](const Slot& r) {
          Walk walk(r, c, whole.shape, box, probe);
          if (walk.hull().size() == 0) return;
          meetings.push_back({&r.version(reference_copy), &c.version(candidate_copy),
                              link.reference, std::move(walk)});
        };
        if (whole.slots.size() <= kFewSlots) {
          std::ranges::for_each(whole.slots, meet);
          continue;
        }
        const SlotIndex& index = indices.try_emplace(link.reference, whole).first->second;
        index.near(Walk(whole_slot(whole.shape), c, whole.shape, box).hull(), meet);
      }
    }
  }
  return meetings;
}

Sources::Sources(const Meeting& meeting, const MeasureOptions& options) {
  for (const Term& term : meeting.reference->terms) reference.push_back(&term.shard);
  for (const Term& term : meeting.candidate->terms) candidate.push_back(&term.shard);
  const auto& ours = reference.front()->guides;
  const auto& theirs = candidate.front()->guides;
  for (; options.agreement && guides < ours.size(); ++guides) {
    if (ours.at(guides) == nullptr || theirs.at(guides) == nullptr) break;
    reference.push_back(ours.at(guides));
    candidate.push_back(theirs.at(guides));
  }
}

RunTotal compare_meeting(const Meeting& meeting, Slice window, const MeasureOptions& options,
                         std::int64_t row_length, std::span<Sums> rows, const Crew& crew) {
  const Sources sources(meeting, options);
  const auto addends = [&](const Piece& piece, double scale) {
    std::vector<Addend> all;
    for (const Term& term : piece.terms)
      all.push_back({term.shard.own_values(crew), term.weight * scale});
    return all;
  };
  const auto ours = addends(*meeting.reference, 1);
  const auto theirs = addends(*meeting.candidate, options.scale);
  std::vector<GuidePair> guides;
  for (std::size_t i = 0; i < sources.guides; ++i) {
    guides.push_back({sources.reference[ours.size() + i]->own_values(crew),
                      sources.candidate[theirs.size() + i]->own_values(crew),
                      i == 0 ? options.guide_scale : 1,
                      options.agreement.value_or(0) * static_cast<double>(i + 1)});
  }
  Operands operands{ours, theirs, guides};
  if (options.round_reference) operands.round_reference = theirs.front().values.dtype;
  operands.fill_limit = options.fill_limit;

  // The shards of a piece, and their guides, all store the same range.
  const auto our_start = sources.reference.front()->record->range.begin;
  const auto their_start = sources.candidate.front()->record->range.begin;
  const auto hashers = [&](const std::vector<const Shard*>& shards) {
    std::vector<Hasher> all;
    for (const Shard* shard : shards) {
      if (shard->file->has_values() && !options.probe)
        all.emplace_back(*shard, crew.communicator().size() > 1);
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
        expect_reading(unannounced * static_cast<std::int64_t>(size_of(shard->record->dtype)));
    }
    unannounced = 0;
  };
  meeting.walk.visit(window, [&](const Overlap& o) {
    for (std::int64_t done = 0; done < o.size; done += kLongestRun) {
      const auto row = options.probe ? 0 : (o.whole + done) / row_length;
      const RowRun run{o.reference + done - our_start, o.candidate + done - their_start,
                       std::min(kLongestRun, o.size - done),
                       options.probe ? kLongestRun : row_length,
                       options.probe ? 0 : o.whole + done - (row * row_length)};
      const RunTotal part =
          add_row_differences(operands, run, rows.subspan(static_cast<std::size_t>(row)));
      for (const Hasher& hasher : our_hashers) hasher.has_read(run.reference, run.size);
      for (const Hasher& hasher : their_hashers) hasher.has_read(run.candidate, run.size);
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
