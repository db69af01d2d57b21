#include "pair/samples.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "batch_sharding.h"

namespace ttrace {
namespace {

constexpr std::size_t kMaxSimilarityTests = 1 << 20;

/// Whether two samples are the same but for some elements, or for their order.
double similarity(std::vector<float> a, std::vector<float> b, bool floating) {
  if (a.size() != b.size() || a.empty()) return 0;
  // Fill values, such as an image's background or pad tokens, make any two samples look alike.
  std::map<float, std::size_t> counts;
  for (const float value : a) counts[std::isnan(value) ? 0 : value]++;
  const auto common = *std::ranges::max_element(counts, {}, &decltype(counts)::value_type::second);
  double close = 0;
  double telling = 0;
  for (std::size_t i = 0; i < a.size(); ++i) {
    if (4 * common.second > a.size() && a[i] == common.first && b[i] == common.first) continue;
    ++telling;
    close += std::abs(a[i] - b[i]) <= (floating ? std::abs(a[i]) / 32 : 0) ? 1 : 0;
  }
  const double share = telling == 0 ? 1 : close / telling;
  if (floating || a.size() < 8) return share;
  std::ranges::sort(a);
  std::ranges::sort(b);
  return a == b ? std::max(share, 0.5) : share;
}

/// A row that is all padding only fills its batch up.
bool is_dummy(const Sample& sample, const Batches& batches) {
  return sample.span.size() == 0 && batches.microbatches[sample.microbatch].length > 0;
}

class Matcher {
 public:
  Matcher(const SampleValues& reference, const SampleValues& candidate)
      : reference_(reference),
        candidate_(candidate),
        partner_(reference.values.size(), kNone),
        taken_(candidate.values.size()) {
    pair_equal([](const Sample& s) { return Key{s.key, s.labels, s.rest}; });
    pair_equal([](const Sample& s) { return Key{s.key, s.labels}; });
    pair_equal([](const Sample& s) { return Key{s.key}; });
    // One run may get no attention mask, and so not know where the padding is.
    if (reference.batches.ragged != candidate.batches.ragged &&
        reference.values.size() == candidate.values.size())
      pair_equal([](const Sample& s) { return Key{s.padded}; });
  }

  /// Pairs what is left by likeness. The comparison of the inputs then shows what differs.
  void pair_similar(bool floating) {
    std::size_t tests = 0;
    std::size_t looked = 0;
    for (std::size_t r = 0; r < partner_.size(); ++r) {
      if (partner_[r] != kNone) continue;
      double best = 0.499;
      for (std::size_t c = 0; c < taken_.size() && tests < kMaxSimilarityTests; ++c) {
        tests += ++looked % 64 == 0 ? 1 : 0;
        if (taken_[c] ||
            reference_.batches.samples[r].span.size() != candidate_.batches.samples[c].span.size())
          continue;
        tests += 1 + (reference_.values[r].size() / 64);
        const double share = similarity(reference_.values[r], candidate_.values[c], floating);
        if (share <= best) continue;
        best = share;
        partner_[r] = c;
      }
      if (partner_[r] != kNone) taken_[partner_[r]] = true;
    }
  }

  [[nodiscard]] SampleMap result() const {
    SampleMap map{.reference = reference_.batches, .candidate = candidate_.batches};
    std::set<std::uint64_t> paired;
    for (std::size_t r = 0; r < partner_.size(); ++r) {
      const Sample& sample = map.reference.samples[r];
      if (partner_[r] == kNone) {
        if (!is_dummy(sample, map.reference)) map.lost.push_back(sample);
      } else {
        auto& [ours, theirs] = map.pairs.emplace_back(sample, map.candidate.samples[partner_[r]]);
        if (ours.span.size() != theirs.span.size())
          ours.span = theirs.span = std::ranges::min(ours.span, theirs.span, {}, &Slice::size);
        paired.insert(sample.key);
      }
    }
    for (std::size_t c = 0; c < taken_.size(); ++c) {
      if (taken_[c] || is_dummy(map.candidate.samples[c], map.candidate)) continue;
      map.extra.push_back(map.candidate.samples[c]);
      map.repeated += paired.contains(map.extra.back().key) ? 1 : 0;
    }
    return map;
  }

 private:
  using Key = std::array<std::uint64_t, 3>;
  static constexpr std::size_t kNone = SIZE_MAX;

  /// Equal samples pair in the order in which they occur.
  void pair_equal(Key (*key)(const Sample&)) {
    std::multimap<Key, std::size_t> waiting;
    for (std::size_t c = 0; c < taken_.size(); ++c) {
      if (!taken_[c]) waiting.emplace(key(candidate_.batches.samples[c]), c);
    }
    for (std::size_t r = 0; r < partner_.size(); ++r) {
      const Key wanted = key(reference_.batches.samples[r]);
      const auto first = waiting.lower_bound(wanted);
      if (partner_[r] != kNone || first == waiting.end() || first->first != wanted) continue;
      partner_[r] = first->second;
      taken_[first->second] = true;
      waiting.erase(first);
    }
  }

  const SampleValues& reference_;
  const SampleValues& candidate_;
  std::vector<std::size_t> partner_;
  std::vector<bool> taken_;
};

std::optional<std::vector<std::size_t>> find_same_microbatches(const SampleMap& map) {
  if (!map.complete() || map.reference.microbatches.size() != map.candidate.microbatches.size())
    return std::nullopt;
  std::vector<std::size_t> same_microbatches(map.reference.microbatches.size(), SIZE_MAX);
  for (const auto& [r, c] : map.pairs) {
    const Microbatch& ours = map.reference.microbatches[r.microbatch];
    const Microbatch& theirs = map.candidate.microbatches[c.microbatch];
    if (same_microbatches[r.microbatch] == SIZE_MAX) same_microbatches[r.microbatch] = c.microbatch;
    if (same_microbatches[r.microbatch] != c.microbatch || r.row != c.row || r.span != c.span ||
        ours.rows != theirs.rows || ours.length != theirs.length) {
      return std::nullopt;
    }
  }
  return std::ranges::count(same_microbatches, SIZE_MAX) == 0 ? std::optional(same_microbatches)
                                                              : std::nullopt;
}

std::optional<SampleMap::Nesting> find_nesting(const SampleMap& map, bool candidate_cuts) {
  if (!map.complete() || map.same_microbatches) return std::nullopt;
  std::map<std::size_t, std::pair<std::size_t, std::int64_t>> places;  // Of each part's first row.
  for (const auto& [ours, theirs] : map.pairs) {
    const auto& [whole, part] = candidate_cuts ? std::tie(ours, theirs) : std::tie(theirs, ours);
    const std::pair place(whole.microbatch, whole.row - part.row);
    if (places.try_emplace(part.microbatch, place).first->second != place) return std::nullopt;
  }
  std::map<std::pair<std::size_t, std::int64_t>, std::size_t> in_order;
  for (const auto& [part, place] : places) in_order.emplace(place, part);
  SampleMap::Nesting nesting{candidate_cuts};
  nesting.parts.resize((candidate_cuts ? map.reference : map.candidate).microbatches.size());
  for (const auto& [place, part] : in_order) nesting.parts[place.first].push_back(part);
  const auto parts = (candidate_cuts ? map.candidate : map.reference).microbatches.size();
  return in_order.size() == parts ? std::optional(nesting) : std::nullopt;
}

std::vector<SampleValues> read_all(const RunGraph& graph, bool all) {
  std::vector<SampleValues> found;
  for (const BatchSharding& sharding : possible_shardings(graph)) {
    auto read = read_samples(graph, sharding);
    if (!read) continue;
    found.push_back(std::move(*read));
    if (!all) break;
  }
  return found;
}

/// The pair of shardings under which the fewest samples are left over.
std::optional<SampleMap> best_match(const std::vector<SampleValues>& reference,
                                    const std::vector<SampleValues>& candidate,
                                    std::optional<bool> similar_floats) {
  std::optional<SampleMap> best;
  const auto share = [](const SampleMap& map) {
    return static_cast<double>(map.pairs.size()) /
           static_cast<double>(
               std::max<std::size_t>(map.pairs.size() + map.lost.size() + map.extra.size(), 1));
  };
  for (const SampleValues& ours : reference) {
    for (const SampleValues& theirs : candidate) {
      Matcher matcher(ours, theirs);
      if (similar_floats) matcher.pair_similar(*similar_floats);
      SampleMap map = matcher.result();
      if (map.complete()) return map;
      if (!best || share(map) > share(*best)) best = std::move(map);
    }
  }
  return best;
}

}  // namespace

SampleMap match_samples(const RunGraph& reference, const RunGraph& candidate) {
  auto ours = read_all(reference, false);
  auto map = best_match(ours, read_all(candidate, false), std::nullopt);
  if (!map || !map->complete()) {
    const auto theirs = read_all(candidate, true);
    map = best_match(read_all(reference, true), theirs, std::nullopt);
    if (!map || !map->complete()) {
      // Short rows of an unlikely sharding can be equal by chance, so a partial match needs the
      // reference read in the plain way.
      const Tensor* input = first_input(reference);
      map = best_match(ours, theirs, input != nullptr && is_floating(input->dtype()));
    }
  }
  if (!map) return {};
  map->same_microbatches = find_same_microbatches(*map);
  map->nesting = find_nesting(*map, true);
  if (!map->nesting) map->nesting = find_nesting(*map, false);
  return std::move(*map);
}

}  // namespace ttrace
