#include "pass.h"

#include <algorithm>

namespace ttrace {
namespace {

/// A stripe is about this many elements of the reference, so that it stays in a core's cache while
/// each of the candidate's shards takes its turn.
constexpr std::int64_t kStripe = 1 << 17;
/// But it is longer where many overlaps lie in it, as each has its cost.
constexpr std::int64_t kMinPerOverlap = 1 << 12;

/// Cuts the reference into stripes of whole rows. The cuts, and the order of every sum, depend on
/// the alignment alone, so that any number of threads and MPI ranks gives the same bits.
class Pass {
 public:
  Pass(Executor& executor, std::vector<ShardOverlap> overlaps, const MeasureOptions& options,
       const RowGrid& grid)
      : executor_(executor), overlaps_(std::move(overlaps)), options_(options), grid_(grid) {
    std::ranges::stable_sort(overlaps_, {}, &ShardOverlap::part);
    result_.rows.resize(options.probe ? 1 : grid.first.back());
    for (std::size_t begin = 0, end = 0; begin < overlaps_.size(); begin = end) {
      while (end < overlaps_.size() && overlaps_[end].part == overlaps_[begin].part) ++end;
      cut(begin, end);
    }
  }

  PassResult run() {
    executor_.next_pass();
    able_.resize(overlaps_.size());
    if (executor_.held() == nullptr) {
      run_stripes({0, std::ssize(overlaps_)});
    } else {
      run_in_waves(*executor_.held());
    }
    if (executor_.communicator().size() > 1) pool_sums();
    std::vector<Sums> totals(overlaps_.size());
    for (const Share& share : shares_) {
      totals[share.overlap] += share.total.sums;
      result_.count += share.total.count;
    }
    for (std::size_t m = 0; m < overlaps_.size() && !options_.probe; ++m) {
      for (const Shard& holder : overlaps_[m].candidate->holders)
        result_.by_rank[holder.rank] += totals[m];
    }
    return std::move(result_);
  }

 private:
  /// What one overlap has in one stripe.
  struct Share {
    std::size_t overlap = 0;
    RunTotal total;
  };

  struct Stripe {
    Slice window;
    std::size_t first_share = 0;
    std::size_t end_share = 0;
  };

  /// Adds the stripes of one assembly, whose overlaps these are.
  void cut(std::size_t begin, std::size_t end) {
    std::int64_t extent = 0;
    std::int64_t spanned = 0;
    for (auto m = begin; m < end; ++m) {
      extent = std::max(extent, overlaps_[m].elements.hull().end);
      spanned += overlaps_[m].elements.hull().size();
    }
    const auto row = grid_.lengths[overlaps_[begin].part];
    const auto wanted =
        options_.probe ? extent : std::max(kStripe, kMinPerOverlap * (spanned / extent));
    const auto length = (wanted + row - 1) / row * row;
    std::vector<std::vector<std::size_t>> in_stripe(
        static_cast<std::size_t>(1 + (extent / length)));
    for (auto m = begin; m < end; ++m) {
      const Slice hull = overlaps_[m].elements.hull();
      for (auto s = hull.begin / length; s * length < hull.end; ++s)
        in_stripe[static_cast<std::size_t>(s)].push_back(m);
    }
    for (std::size_t s = 0; s < in_stripe.size(); ++s) {
      if (in_stripe[s].empty()) continue;
      const auto start = static_cast<std::int64_t>(s) * length;
      stripes_.push_back(
          {{start, start + length}, shares_.size(), shares_.size() + in_stripe[s].size()});
      for (const std::size_t m : in_stripe[s]) shares_.push_back({.overlap = m});
    }
    if (!options_.probe) elements_ += extent;
  }

  void run_stripes(Slice overlaps) {
    executor_.run(stripes_.size(), elements_, [&](std::size_t s) {
      for (auto i = stripes_[s].first_share; i < stripes_[s].end_share; ++i) {
        const std::size_t m = shares_[i].overlap;
        const auto number = static_cast<std::int64_t>(m);
        // A probe has one row, which a single process must sum to keep the order.
        const bool taken = executor_.takes(options_.probe ? 0 : s, stripes_.size(), able_[m]);
        if (number < overlaps.begin || number >= overlaps.end || !taken) continue;
        const ShardOverlap& overlap = overlaps_[m];
        shares_[i].total = compare_overlap(
            overlap, stripes_[s].window, options_, grid_.lengths[overlap.part],
            std::span(result_.rows).subspan(options_.probe ? 0 : grid_.first[overlap.part]),
            executor_);
      }
    });
  }

  /// In a running job, an overlap goes to the ranks that hold all its values. If there are none, as
  /// for a partial sum, values must travel, and a bounded amount of them at a time.
  void run_in_waves(HeldValues& held) {
    held.trim();
    std::int64_t begin = 0;
    std::int64_t copied = 0;
    for (std::size_t m = 0; m < overlaps_.size(); ++m) {
      const OverlapShards sources(overlaps_[m], options_);
      for (const auto* side : {&sources.candidate, &sources.reference}) {
        for (const Shard* shard : *side) {
          if (!shard->file->has_values()) copied += narrow_or_share(able_[m], *shard->record, held);
        }
      }
      if (copied <= HeldValues::kMaxCopied && m + 1 < overlaps_.size()) continue;
      const auto end = static_cast<std::int64_t>(m + 1);
      run_stripes({begin, end});
      held.trim();
      begin = end;
      copied = 0;
    }
  }

  /// Returns how many bytes had to travel.
  std::int64_t narrow_or_share(std::vector<int>& able, const RecordView& record, HeldValues& held) {
    std::vector<int> both = able.empty() ? held.holders(record) : std::vector<int>();
    std::ranges::set_intersection(able, held.holders(record), std::back_inserter(both));
    if (both.empty()) {
      held.share(record);
      return record.bytes();
    }
    able = std::move(both);
    return 0;
  }

  /// Each sum of stored values is zero on all processes but one, so adding them loses nothing.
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
    if (!numbers.empty()) executor_.communicator().all_reduce_sum(numbers);
    auto next = numbers.begin();
    each_number([&]<typename Number>(Number& number) { number = static_cast<Number>(*next++); });
  }

  Executor& executor_;
  std::vector<ShardOverlap> overlaps_;
  const MeasureOptions& options_;
  const RowGrid& grid_;
  std::vector<std::vector<int>> able_;  ///< By overlap: who has its values; empty for everyone.
  std::vector<Stripe> stripes_;
  std::vector<Share> shares_;
  std::int64_t elements_ = 0;
  PassResult result_;
};

}  // namespace

PassResult run_pass(Executor& executor, std::vector<ShardOverlap> overlaps,
                    const MeasureOptions& options, const RowGrid& grid) {
  return Pass(executor, std::move(overlaps), options, grid).run();
}

}  // namespace ttrace
