#include "pass.h"

#include <algorithm>

#include "crew.h"
#include "meeting.h"

namespace ttrace {
namespace {

/// A stripe is about this many elements of the reference, so that it stays in a core's cache while
/// each of the candidate's shards takes its turn.
constexpr std::int64_t kStripe = 1 << 17;
/// But it is longer where many meetings lie in it, as each has its cost.
constexpr std::int64_t kLeastPerMeeting = 1 << 12;

/// Cuts the reference into stripes of whole rows. The cuts, and the order of every sum, depend on
/// the alignment alone, so that any number of threads and MPI ranks gives the same bits.
class Pass {
 public:
  Pass(std::vector<Meeting> meetings, const MeasureOptions& options, const RowGrid& grid)
      : meetings_(std::move(meetings)), options_(options), grid_(grid) {
    std::ranges::stable_sort(meetings_, {}, &Meeting::part);
    result_.rows.resize(options.probe ? 1 : grid.first.back());
    for (std::size_t begin = 0, end = 0; begin < meetings_.size(); begin = end) {
      while (end < meetings_.size() && meetings_[end].part == meetings_[begin].part) ++end;
      cut(begin, end);
    }
  }

  PassResult run() {
    crew_.next_pass();
    able_.resize(meetings_.size());
    if (crew_.held() == nullptr) {
      run_stripes({0, std::ssize(meetings_)});
    } else {
      run_in_waves(*crew_.held());
    }
    if (crew_.communicator().size() > 1) pool_sums();
    std::vector<Sums> totals(meetings_.size());
    for (const Share& share : shares_) {
      totals[share.meeting] += share.total.sums;
      result_.count += share.total.count;
    }
    for (std::size_t m = 0; m < meetings_.size() && !options_.probe; ++m) {
      for (const Shard& holder : meetings_[m].candidate->holders)
        result_.by_rank[holder.rank] += totals[m];
    }
    return std::move(result_);
  }

 private:
  /// What one meeting has in one stripe.
  struct Share {
    std::size_t meeting = 0;
    RunTotal total;
  };

  struct Stripe {
    Slice window;
    std::size_t first_share = 0;
    std::size_t end_share = 0;
  };

  /// Adds the stripes of one assembly, whose meetings these are.
  void cut(std::size_t begin, std::size_t end) {
    std::int64_t extent = 0;
    std::int64_t spanned = 0;
    for (auto m = begin; m < end; ++m) {
      extent = std::max(extent, meetings_[m].walk.hull().end);
      spanned += meetings_[m].walk.hull().size();
    }
    const auto row = grid_.lengths[meetings_[begin].part];
    const auto wanted =
        options_.probe ? extent : std::max(kStripe, kLeastPerMeeting * (spanned / extent));
    const auto length = (wanted + row - 1) / row * row;
    std::vector<std::vector<std::size_t>> members(static_cast<std::size_t>(1 + (extent / length)));
    for (auto m = begin; m < end; ++m) {
      const Slice hull = meetings_[m].walk.hull();
      for (auto s = hull.begin / length; s * length < hull.end; ++s)
        members[static_cast<std::size_t>(s)].push_back(m);
    }
    for (std::size_t s = 0; s < members.size(); ++s) {
      if (members[s].empty()) continue;
      const auto start = static_cast<std::int64_t>(s) * length;
      stripes_.push_back(
          {{start, start + length}, shares_.size(), shares_.size() + members[s].size()});
      for (const std::size_t m : members[s]) shares_.push_back({.meeting = m});
    }
    if (!options_.probe) elements_ += extent;
  }

  void run_stripes(Slice meetings) {
    crew_.run(stripes_.size(), elements_, [&](std::size_t s) {
      for (auto i = stripes_[s].first_share; i < stripes_[s].end_share; ++i) {
        const std::size_t m = shares_[i].meeting;
        const auto number = static_cast<std::int64_t>(m);
        // A probe has one row, which a single member must sum to keep the order.
        const bool taken = crew_.takes(options_.probe ? 0 : s, stripes_.size(), able_[m]);
        if (number < meetings.begin || number >= meetings.end || !taken) continue;
        const Meeting& meeting = meetings_[m];
        shares_[i].total = compare_meeting(
            meeting, stripes_[s].window, options_, grid_.lengths[meeting.part],
            std::span(result_.rows).subspan(options_.probe ? 0 : grid_.first[meeting.part]), crew_);
      }
    });
  }

  /// In a running job, a meeting goes to the ranks that hold all its values. If there are none, as
  /// for a partial sum, values must travel, and a bounded amount of them at a time.
  void run_in_waves(HeldValues& held) {
    held.trim();
    std::int64_t begin = 0;
    std::int64_t copied = 0;
    for (std::size_t m = 0; m < meetings_.size(); ++m) {
      const Sources sources(meetings_[m], options_);
      for (const auto* side : {&sources.candidate, &sources.reference}) {
        for (const Shard* shard : *side) {
          if (!shard->file->has_values()) copied += narrow_or_share(able_[m], *shard->record, held);
        }
      }
      if (copied <= HeldValues::kMostCopied && m + 1 < meetings_.size()) continue;
      const auto end = static_cast<std::int64_t>(m + 1);
      run_stripes({begin, end});
      held.trim();
      begin = end;
      copied = 0;
    }
  }

  /// Returns how many bytes had to travel.
  std::int64_t narrow_or_share(std::vector<int>& able, const Entry& record, HeldValues& held) {
    std::vector<int> both = able.empty() ? held.holders(record) : std::vector<int>();
    std::ranges::set_intersection(able, held.holders(record), std::back_inserter(both));
    if (both.empty()) {
      held.share(record, crew_.communicator());
      return record.bytes();
    }
    able = std::move(both);
    return 0;
  }

  /// Each sum of stored values is zero on all members but one, so adding them loses nothing.
  void pool_sums() {
    std::vector<double> numbers;
    numbers.reserve((4 * result_.rows.size()) + (5 * shares_.size()));
    const auto each_number = [&](auto use) {
      const auto of_sums = [&](Sums& sums) {
        use(sums.dd);
        use(sums.dr);
        use(sums.rr);
        use(sums.non_finite);
      };
      std::ranges::for_each(result_.rows, of_sums);
      for (Share& share : shares_) {
        of_sums(share.total.sums);
        use(share.total.count);
      }
    };
    each_number([&](auto number) { numbers.push_back(static_cast<double>(number)); });
    if (!numbers.empty()) crew_.communicator().all_reduce_sum(numbers);
    auto next = numbers.begin();
    each_number([&]<typename Number>(Number& number) { number = static_cast<Number>(*next++); });
  }

  Crew& crew_ = Crew::current();
  std::vector<Meeting> meetings_;
  const MeasureOptions& options_;
  const RowGrid& grid_;
  std::vector<std::vector<int>> able_;  ///< By meeting: who has its values; empty for everyone.
  std::vector<Stripe> stripes_;
  std::vector<Share> shares_;
  std::int64_t elements_ = 0;
  PassResult result_;
};

}  // namespace

PassResult run_pass(const Alignment& alignment, std::size_t reference_copy,
                    std::size_t candidate_copy, const MeasureOptions& options,
                    const RowGrid& grid) {
  return Pass(find_meetings(alignment, reference_copy, candidate_copy, options.probe), options,
              grid)
      .run();
}

}  // namespace ttrace
