// A row is known by the signs of its elements, which neither rounding nor a factor changes.
#include <algorithm>
#include <cmath>
#include <unordered_map>

#include "weights/weights.h"

namespace ttrace {
namespace {

constexpr std::int64_t kSigns = 64;
constexpr std::size_t kKept = 16;
/// Shorter rows are alike by chance.
constexpr std::int64_t kShortestRow = 8;
/// Of the rows with the same signs, so many are looked at.
constexpr std::size_t kMaxAlike = 256;

/// A few elements, spread over a row or over a whole tensor.
struct Fingerprint {
  template <typename Element>
  Fingerprint(std::int64_t length, Element element) : key(static_cast<std::uint64_t>(length)) {
    const auto count = std::min(length, kSigns);
    std::uint64_t signs = 0;
    for (std::int64_t i = 0; i < count; ++i) {
      // The offset keeps the places of a matrix from lying in one column.
      const double value = element((i * length / count) + (i * 7 % (length / count)));
      signs = (2 * signs) + (std::signbit(value) ? 1 : 0);
      values.at(static_cast<std::size_t>(i) % kKept) += static_cast<float>(value);
    }
    key = checksum(std::as_bytes(std::span(&signs, 1)), key);
    allows_factor = count >= std::ssize(values);
  }

  /// Infinite unless they are the same but for rounding, or for a factor.
  [[nodiscard]] double distance(const Fingerprint& other) const {
    double ours = 0;
    double theirs = 0;
    double product = 0;
    for (std::size_t i = 0; i < kKept; ++i) {
      ours += std::pow(values.at(i), 2);
      theirs += std::pow(other.values.at(i), 2);
      product += static_cast<double>(values.at(i)) * other.values.at(i);
    }
    const double squared = (ours + theirs - (2 * product)) / ours;
    const bool alike = allows_factor ? product > 0.995 * std::sqrt(ours * theirs) : squared < 4e-4;
    return key == other.key && alike ? squared : INFINITY;
  }

  std::uint64_t key;
  std::array<float, kKept> values = {};
  bool allows_factor = false;
};

Fingerprint of_whole(const Dense& dense) {
  return {std::ssize(dense.values), [&](auto i) { return dense.values[i]; }};
}

Fingerprint of_row(const Dense& dense, const RowView& view, std::int64_t row) {
  return {view.length, [&](auto i) { return dense.values[view.index(row, i)]; }};
}

bool has_one_value(const Dense& dense) {
  return std::ranges::adjacent_find(dense.values, std::not_equal_to()) == dense.values.end();
}

class MatrixMatcher {
 public:
  MatrixMatcher(const Weights& weights, const Taken& taken) : weights_(weights) {
    for (int weight = 0; weight < std::ssize(weights.ours); ++weight) {
      if (!is_matrix(weights.ours[weight]) || taken.ours.contains(name_of(weight))) continue;
      const Dense dense = Dense::of(assemble(weights.ours[weight]->shards, {}).value());
      if (has_one_value(dense)) continue;
      wholes_.emplace(weight, of_whole(dense));
      for (const bool transposed : {false, true}) {
        const RowView view(dense.shape, transposed);
        for (std::int64_t row = 0; is_usable(dense.shape, view) && row < view.count; ++row) {
          const Fingerprint print = of_row(dense, view, row);
          auto& alike = rows_[print.key];
          if (alike.size() < kMaxAlike) alike.push_back({{weight, transposed, row}, print});
        }
      }
    }
  }

  std::optional<Conversion> match(const Tensor& theirs) {
    const auto wholes = possible_wholes(theirs);
    for (const Assembly& whole : wholes) {
      if (whole.replica_count() > wholes.front().replica_count()) break;
      const Dense dense = Dense::of(whole);
      if (has_one_value(dense)) break;
      if (auto same = match_whole(dense)) return same;
      if (auto joined = match_rows(dense)) return joined;
    }
    return std::nullopt;
  }

 private:
  static bool is_usable(const Shape& shape, const RowView& view) {
    return shape.size() <= 3 && view.length >= kShortestRow;
  }
  [[nodiscard]] std::string name_of(int weight) const {
    return parameter_name(weights_.ours[weight]->id);
  }
  [[nodiscard]] const Shape& shape_of(int weight) const {
    return weights_.shapes.at(name_of(weight));
  }

  [[nodiscard]] bool is_free(const FoundRow& row) const {
    const auto used = used_.find(row.weight);
    return used == used_.end() ||
           (!used->second.whole && used->second.transposed == row.transposed &&
            !used->second.rows.contains(row.row));
  }

  Conversion take_whole(int weight) {
    used_[weight].whole = true;
    return {.parts = {{name_of(weight)}}};
  }

  std::optional<Conversion> match_whole(const Dense& dense) {
    const Fingerprint print = of_whole(dense);
    std::pair<double, int> best(INFINITY, -1);
    for (const auto& [weight, ours] : wholes_) {
      if (ours.key == print.key && !used_.contains(weight) && shape_of(weight) == dense.shape)
        best = std::min(best, {ours.distance(print), weight});
    }
    return best.second < 0 ? std::nullopt : std::optional(take_whole(best.second));
  }

  /// Of equal rows, such as those of copied experts, the one after `previous` is the likeliest.
  [[nodiscard]] FoundRow find_row(const Fingerprint& print, FoundRow previous) const {
    ++previous.row;
    FoundRow best;
    double least = INFINITY;
    const auto alike = rows_.find(print.key);
    if (alike == rows_.end()) return best;
    for (const auto& [row, ours] : alike->second) {
      const double distance = ours.distance(print);
      if (std::isinf(distance) || distance > least || (distance == least && row != previous) ||
          !is_free(row))
        continue;
      best = row;
      least = distance;
    }
    return best;
  }

  void take(const FoundRow& row) {
    used_[row.weight].transposed = row.transposed;
    used_[row.weight].rows.insert(row.row);
  }

  void give_back(const FoundRow& row) {
    used_[row.weight].rows.erase(row.row);
    if (used_[row.weight].rows.empty()) used_.erase(row.weight);
  }

  /// A row that is wrong, or zero, is taken for the one that its neighbours leave out.
  void fill_gaps(std::vector<FoundRow>& rows) {
    for (const int way : {1, -1}) {
      for (std::int64_t i = 1; i < std::ssize(rows); ++i) {
        const auto at = way > 0 ? i : std::ssize(rows) - 1 - i;
        FoundRow next = rows[at - way];
        next.row += way;
        if (rows[at].weight >= 0 || next.weight < 0 || next.row < 0 || !is_free(next) ||
            next.row >= RowView(shape_of(next.weight), next.transposed).count)
          continue;
        take(rows[at] = next);
      }
    }
  }

  std::optional<Conversion> match_rows(const Dense& dense) {
    for (const bool transposed : {false, true}) {
      const RowView view(dense.shape, transposed);
      if (!is_usable(dense.shape, view)) continue;
      std::vector<FoundRow> rows;
      std::map<int, std::int64_t> counts;
      for (std::int64_t row = 0; row < view.count; ++row) {
        rows.push_back(find_row(of_row(dense, view, row), row > 0 ? rows.back() : FoundRow()));
        if (rows.back().weight < 0) continue;
        take(rows.back());
        ++counts[rows.back().weight];
      }
      if (4 * std::ranges::count(rows, -1, &FoundRow::weight) < 3 * view.count) {
        if (counts.size() == 1 && is_same_weight(dense.shape, transposed, rows))
          return take_whole(counts.begin()->first);
        fill_gaps(rows);
        if (std::ranges::count(rows, -1, &FoundRow::weight) == 0) {
          Conversion conversion = describe_rows(weights_, rows);
          conversion.stack = dense.shape.size() == 3 ? dense.shape[0] : 0;
          conversion.transposed = transposed;
          return conversion;
        }
      }
      for (const FoundRow& row : rows) give_back(row);
    }
    return std::nullopt;
  }

  /// Most rows are in their own place, so the others are wrong or padding, which no mapping is to
  /// excuse. A part that is split off a fused weight may look the same, but is a smaller share.
  [[nodiscard]] bool is_same_weight(const Shape& shape, bool transposed,
                                    const std::vector<FoundRow>& rows) const {
    const FoundRow& first = *std::ranges::max_element(rows, {}, &FoundRow::weight);
    const Shape& ours = shape_of(first.weight);
    std::int64_t in_place = 0;
    for (std::int64_t i = 0; i < std::ssize(rows); ++i)
      in_place += rows[i] == FoundRow{first.weight, transposed, i} ? 1 : 0;
    const auto count = RowView(ours, transposed).count;
    return ours.size() == shape.size() && 2 * in_place > std::ssize(rows) &&
           (ours == shape ? 2 * in_place > count : 10 * in_place > 9 * count);
  }

  struct Use {
    bool whole = false;
    bool transposed = false;
    std::set<std::int64_t> rows;
  };

  const Weights& weights_;
  std::map<int, Fingerprint> wholes_;
  std::unordered_map<std::uint64_t, std::vector<std::pair<FoundRow, Fingerprint>>> rows_;
  std::map<int, Use> used_;
};

}  // namespace

void pair_matrices_by_value(const Weights& weights, std::vector<Conversion>& conversions) {
  const Taken taken(conversions);
  MatrixMatcher matcher(weights, taken);
  for (const Tensor* theirs : weights.theirs) {
    if (!is_matrix(theirs) || taken.theirs.contains(parameter_name(theirs->id))) continue;
    if (auto conversion = matcher.match(*theirs))
      conversions.emplace_back(std::move(*conversion)).name = parameter_name(theirs->id);
  }
}

}  // namespace ttrace
