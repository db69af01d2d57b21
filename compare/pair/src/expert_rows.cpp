#include "pair/expert_rows.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <numeric>

#include "graph/row_sketches.h"
#include "graph/whole_reader.h"
#include "row_index.h"

namespace ttrace {
namespace {

/// The squared relative distance beyond which two rows are different tokens.
constexpr double kFarthest = 0.25 * 0.25;
/// Rows this much farther than the nearest, squared, may still be the same token.
constexpr double kNearTie = 16;
/// One number, such as a router's weight, can be nearer to another token's by chance.
constexpr double kSameFeature = 0.05 * 0.05;

/// Longer rows are folded to this many numbers.
constexpr std::size_t kSketchWidth = 64;

/// All rows of one tensor of a call, set after set. A long row is kept as a sketch: its elements
/// are added up in turn with arbitrary signs, which keeps distances to within about a tenth.
struct Rows {
  std::size_t width = 0;
  std::vector<float> values;
  bool folded = false;  ///< A run has stored only each row's fold.

  [[nodiscard]] std::size_t kept() const {
    return folded ? kFoldLength : std::min(width, kSketchWidth);
  }
  [[nodiscard]] std::span<const float> operator[](std::size_t row) const {
    return std::span(values).subspan(row * kept(), kept());
  }

  void append(WholeReader whole, std::int64_t count) {
    const auto length = static_cast<std::int64_t>(width);
    for (std::int64_t row = 0; row < count; ++row) {
      std::array<double, kSketchWidth> sums{};
      std::uint64_t state = 0;
      std::size_t column = 0;
      for (const double value : whole.read({row * length, (row + 1) * length})) {
        state = (state * 6364136223846793005U) + 1442695040888963407U;  // Knuth's generator.
        sums.at(column++ % kSketchWidth) += state >> 63U == 0 ? value : -value;
      }
      for (const double sum : std::span(sums).first(kept()))
        values.push_back(static_cast<float>(sum));
    }
  }

  /// Fails unless the whole is a matrix whose shards have all kept their folds.
  bool append_folds(const Assembly& whole) {
    CommonSketch form{.row_dims = 1};
    form.add({&whole, 1});
    if (whole.shape.size() != 2 || form.row_dims != 1 || form.width != kFoldLength) return false;
    RowSketches sketches({&whole, 1}, form);
    sketches.add(whole, 0);
    for (std::size_t row = 0; row < sketches.rows(); ++row) {
      for (const double sum : sketches.numbers(row)) values.push_back(static_cast<float>(sum));
    }
    return true;
  }
};

std::optional<Rows> read_rows(const std::vector<std::vector<Shard>>& groups,
                              const std::vector<std::int64_t>& counts, bool folded) {
  Rows rows{.folded = folded};
  for (std::size_t set = 0; set < counts.size(); ++set) {
    auto assembly = assemble(groups[set], {});
    if (assembly &&
        assembly->replica_count() > 1) {  // Ranks that share an expert hold partial sums.
      const int ranks = count_positions(free_positions(groups[set]));
      assembly = assemble(groups[set], {.factors = {{ranks, {Split::Kind::sum}}}});
    }
    if (!assembly || assembly->shape.empty() || assembly->shape[0] != counts[set])
      return std::nullopt;
    const auto width = static_cast<std::size_t>(element_count(assembly->shape) / counts[set]);
    if (set > 0 && width != rows.width) return std::nullopt;
    rows.width = width;
    if (!folded) rows.append(WholeReader(*assembly), counts[set]);
    if (folded && !rows.append_folds(*assembly)) return std::nullopt;
  }
  return rows;
}

double squared_norm(std::span<const float> row) {
  double sum = 0;
  for (const double value : row) sum += value * value;
  return std::max(sum, std::numeric_limits<double>::min());
}

/// Gives up once the squared distance exceeds `limit`.
double distance(std::span<const float> a, std::span<const float> b, double b_scale, double limit) {
  double sum = 0;
  for (std::size_t i = 0; i < a.size() && sum <= limit; ++i)
    sum += std::pow(a[i] - (b[i] * b_scale), 2);
  return sum;
}

/// One of the call's tensors in both runs, by whose rows tokens can be recognized.
struct RowFeature {
  Rows reference;
  Rows candidate;
  bool up_to_scale = false;
};

double disagreement(const RowFeature& feature, std::size_t r, std::size_t c) {
  const double norm = squared_norm(feature.reference[r]);
  const double scale =
      feature.up_to_scale ? std::sqrt(norm) / std::sqrt(squared_norm(feature.candidate[c])) : 1;
  const double gap = distance(feature.reference[r], feature.candidate[c], scale, 4 * norm) / norm;
  return gap < 4 ? gap : 4;
}

/// Equal tokens, such as the first of each sample, differ in where they go or in their gradient.
/// A fault spoils the later features first, so each decides only what those before it leave open.
std::size_t tell_apart(std::span<const RowFeature> features, std::size_t r,
                       std::vector<std::pair<double, std::size_t>> near) {
  for (const RowFeature& feature : features.subspan(1)) {
    if (near.size() == 1) break;
    const auto gap = [&](const auto& entry) { return disagreement(feature, r, entry.second); };
    const double least = gap(std::ranges::min(near, {}, gap));
    if (least > kFarthest) continue;
    std::erase_if(
        near, [&](const auto& entry) { return gap(entry) > (kNearTie * least) + kSameFeature; });
    for (auto& entry : near) entry.first += gap(entry);
  }
  return std::ranges::min(near).second;
}

std::optional<std::size_t> nearest(std::span<const RowFeature> features, std::size_t r,
                                   std::span<const std::size_t> among) {
  const RowFeature& input = features.front();
  const double norm = squared_norm(input.reference[r]);
  double limit = kFarthest * norm;
  std::vector<std::pair<double, std::size_t>> near;
  for (const std::size_t c : among) {
    const double gap = distance(input.reference[r], input.candidate[c], 1, limit);
    if (!(gap <= limit)) continue;
    near.emplace_back(gap, c);
    limit = std::min(limit, (kNearTie * gap) + (1e-12 * norm));
  }
  std::erase_if(near, [&](const auto& entry) { return entry.first > limit; });
  if (near.empty()) return std::nullopt;
  for (auto& entry : near) entry.first /= norm;
  return tell_apart(features, r, std::move(near));
}

std::vector<std::pair<std::size_t, std::int64_t>> places(const std::vector<std::int64_t>& counts) {
  std::vector<std::pair<std::size_t, std::int64_t>> all;
  for (std::size_t set = 0; set < counts.size(); ++set) {
    for (std::int64_t row = 0; row < counts[set]; ++row) all.emplace_back(set, row);
  }
  return all;
}

const Tensor* matrix_input(const CallNode& call) {
  if (call.tensors.empty()) return nullptr;
  const Tensor* first = call.tensors.front();
  const auto is_matrix = [](const Shard& shard) { return shard.record->shape.size() == 2; };
  const bool fits = first->id.role == Role::input && is_floating(first->dtype()) &&
                    std::ranges::all_of(first->shards, is_matrix);
  return fits ? first : nullptr;
}

}  // namespace

/// Ranks that got the same rows share the expert between them.
ExpertRows::Sets ExpertRows::find_sets(const Tensor& input) {
  Sets sets;
  std::map<std::pair<int, std::uint64_t>, std::size_t> known;
  for (const Shard& shard : input.shards) {
    if (shard.record->shape[0] == 0) continue;
    const auto [entry, added] =
        known.try_emplace({shard.microbatch, shard.record->checksum}, sets.rows.size());
    if (added) sets.rows.push_back(shard.record->shape[0]);
    sets.of[{shard.rank, shard.microbatch}] = entry->second;
  }
  return sets;
}

std::optional<ExpertRows> ExpertRows::match(const CallNode& reference, const CallNode& candidate) {
  const Tensor* ours = matrix_input(reference);
  const Tensor* theirs = matrix_input(candidate);
  if (ours == nullptr || theirs == nullptr) return std::nullopt;
  ExpertRows map;
  map.reference_ = find_sets(*ours);
  map.candidate_ = find_sets(*theirs);

  std::vector<RowFeature> features;
  for (const Tensor* r : reference.tensors) {
    const auto c = r == ours ? candidate.tensors.begin()
                             : std::ranges::find(candidate.tensors, r->id, &Tensor::id);
    if (c == candidate.tensors.end() || !r->missing().empty() || !(*c)->missing().empty()) continue;
    const bool folded = r->is_sketched() || (*c)->is_sketched();
    auto r_rows = read_rows(map.group(*r, true), map.reference_.rows, folded);
    auto c_rows = read_rows(map.group(**c, false), map.candidate_.rows, folded);
    if (r_rows && c_rows && r_rows->width == c_rows->width) {
      features.push_back({std::move(*r_rows), std::move(*c_rows), is_backward(r->id.role)});
    } else if (r == ours) {
      return std::nullopt;
    }
  }

  const auto r_places = places(map.reference_.rows);
  const auto c_places = places(map.candidate_.rows);
  if (r_places.size() != c_places.size()) return std::nullopt;
  if (r_places.empty()) return map;
  const RowFeature& input = features.front();
  RowIndex index(input.candidate.values, input.candidate.kept());
  std::vector<bool> taken(c_places.size());
  for (std::size_t r = 0; r < r_places.size(); ++r) {
    auto c = nearest(features, r, index.near(input.reference[r], taken));
    if (!c) {  // The index may have missed it.
      std::vector<std::size_t> left(taken.size());
      std::iota(left.begin(), left.end(), 0);
      std::erase_if(left, [&](std::size_t row) { return taken[row]; });
      c = nearest(features, r, left);
    }
    if (!c) return std::nullopt;
    taken[*c] = true;
    map.pairs_[{r_places[r].first, c_places[*c].first}].push_back(
        {r_places[r].second, c_places[*c].second, 1});
  }
  return map;
}

std::vector<std::vector<Shard>> ExpertRows::group(const Tensor& tensor, bool of_reference) const {
  const Sets& sets = of_reference ? reference_ : candidate_;
  std::vector<std::vector<Shard>> groups(sets.rows.size());
  for (const Shard& shard : tensor.shards) {
    if (const auto found = sets.of.find({shard.rank, shard.microbatch}); found != sets.of.end()) {
      groups[found->second].push_back(shard);
    } else if (element_count(shard.record->shape) > 0) {
      groups.emplace_back().push_back(shard);
    }
  }
  return groups;
}

std::optional<Alignment> ExpertRows::pair(const std::vector<Assembly>& reference,
                                          const std::vector<Assembly>& candidate) const {
  const auto rows = [](const Assembly& assembly) {
    return assembly.shape.empty() ? -1 : assembly.shape[0];
  };
  if (!std::ranges::equal(reference, reference_.rows, {}, rows) ||
      !std::ranges::equal(candidate, candidate_.rows, {}, rows)) {
    return std::nullopt;
  }
  Alignment alignment{reference, candidate};
  for (const auto& [sets, ranges] : pairs_) {
    const Shape& ours = reference[sets.first].shape;
    Shape theirs = candidate[sets.second].shape;
    theirs[0] = ours[0];
    if (ours != theirs) return std::nullopt;
    Box box = common_box(ours, theirs);
    box[0] = ranges;
    alignment.links.push_back({sets.first, sets.second, {std::move(box)}});
  }
  return alignment;
}

}  // namespace ttrace
