// A tensor that is the reference times a factor, or plus a constant.
#include <algorithm>
#include <cmath>

#include "causes/causes.h"
#include "measure/moments.h"

namespace ttrace {
namespace {

bool is_about(double value, double expected) { return std::abs((value / expected) - 1) < 0.02; }

/// The multiple of the reference that comes closest to the candidate.
double factor_of(const Statistics& s) {
  if (s.difference_norm == 0) return 1;
  if (s.reference_norm == 0) return 0;
  return 1 + (s.gain * std::pow(s.difference_norm / s.error / s.reference_norm, 2));
}

/// The ranks of a group that holds the tensor as replicas and has as many members as the factor.
std::vector<int> replica_group_of_size(const Symptom& symptom, double factor) {
  const RunGraph& run = symptom.in.candidate;
  const Tensor& tensor = symptom.result.tensor();
  const auto& parts = symptom.alignment.candidate;
  const bool computed = tensor.id.role == Role::gradient ||
                        (tensor.call >= 0 && symptom.in.reference.producer_of(tensor) >= 0);
  if (!computed || parts.empty() || parts.front().tiles.empty()) return {};
  const ShardSum& values = parts.front().tiles.front().replicas.front();
  if (values.terms.size() != 1) return {};
  std::map<std::string, std::set<int>> groups;
  const auto& first = run.axes(values.holders.front().rank);
  for (const Shard& holder : values.holders) {
    groups["~all"].insert(holder.rank);  // It sorts last.
    for (const Coordinate& along : first) {
      // The expert axis overlaps the others.
      const auto same_elsewhere = [&](const Coordinate& a, const Coordinate& b) {
        return a.axis == along.axis || a == b || run.axis_role(a) == NameRole::expert;
      };
      if (std::ranges::equal(first, run.axes(holder.rank), same_elsewhere))
        groups[along.axis].insert(holder.rank);
    }
  }
  for (const auto& [axis, ranks] : groups) {
    if (ranks.size() > 1 && is_about(factor, static_cast<double>(ranks.size())))
      return {ranks.begin(), ranks.end()};
  }
  return {};
}

/// Whether each row has a factor of its own, as a wrong epsilon gives a norm's output.
bool varies_by_row(const Statistics& s, const Tolerance& tolerance) {
  const double spread = s.gain_spread * std::sqrt(s.effective_rows);
  const double by_chance = s.residual * std::sqrt(static_cast<double>(s.rows) / s.numbers());
  return spread > std::max({2 * by_chance, 2 * tolerance.gain, std::abs(s.gain) / 20});
}

/// The mean squares of the difference that a factor and a constant each leave unexplained.
struct Residuals {
  explicit Residuals(const Symptom& symptom) {
    const auto [ours, theirs, difference] =
        moments_of(symptom.alignment, symptom.pair.options.scale);
    const auto square = [](const MeanAndVariance& some) {
      return some.variance + (some.mean * some.mean);
    };
    const double product = (square(theirs) - square(ours) - square(difference)) / 2;
    constant = difference.mean;
    total = square(difference);
    of_constant = difference.variance;
    of_factor = square(ours) > 0 ? total - (product * product / square(ours)) : total;
  }

  double constant = 0;
  double total = 0;
  double of_constant = 0;
  double of_factor = 0;
};

/// Positions that are off by one often are so only in some places, as after a prompt.
std::optional<Explanation> offset_of_integers(const Symptom& symptom) {
  const Alignment& all = symptom.alignment;
  if (symptom.pair.reference->dtype() == DType::boolean) return std::nullopt;
  std::map<double, std::int64_t> counts;
  for (const auto& link : all.links) {
    for (const Tile& ours : all.reference[link.reference].tiles) {
      for (const Tile& theirs : all.candidate[link.candidate].tiles) {
        all.visit(link, ours, theirs, [&](const ElementRun& run) {
          if (counts.size() > 2) return;
          std::vector<double> r(static_cast<std::size_t>(run.size));
          std::vector<double> c(r.size());
          ours.replica(0).read(run.reference, 1, r);
          theirs.replica(0).read(run.candidate, 1, c);
          for (std::size_t i = 0; i < r.size(); ++i) ++counts[c[i] - r[i]];
        });
      }
    }
  }
  counts.erase(0);
  if (counts.size() != 1 || counts.begin()->second < 2) return std::nullopt;
  const auto [offset, count] = *counts.begin();
  return {{Cause::offset, Evidence{"integer-offset",
                                   {{"tensor", symptom.id},
                                    {"amount", static_cast<std::int64_t>(std::abs(offset))},
                                    {"small", offset < 0},
                                    {"count", count},
                                    {"total", symptom.s.count}}}}};
}

}  // namespace

std::optional<Explanation> test_offset(const Symptom& symptom) {
  const Statistics& s = symptom.s;
  if (s.count < 4 || s.sketch_width > 0 || symptom.has_differing_replicas()) return std::nullopt;
  if (!is_floating(symptom.pair.reference->dtype())) return offset_of_integers(symptom);
  const Residuals left(symptom);
  const double error = s.error * std::sqrt(left.of_constant / left.total);
  // Rounding can make a factor on numbers that are about equal look like a constant.
  const double rounding =
      std::pow(0.3 * epsilon(symptom.pair.candidate->dtype()) * s.reference_rms(), 2);
  if (!(2 * left.of_constant < left.of_factor - (1e-9 * left.total)) ||
      left.of_factor - left.of_constant < rounding || error > symptom.comparison.tolerance.error ||
      (s.count < 16 && 100 * left.of_constant > left.total))
    return std::nullopt;
  return {
      {Cause::offset, Evidence{"offset", {{"tensor", symptom.id}, {"constant", left.constant}}}}};
}

std::optional<Explanation> test_scale(const Symptom& symptom) {
  const double factor = factor_of(symptom.s);
  if (symptom.id.role == Role::grad_norm && !symptom.has_differing_replicas())
    return {{Cause::scale, Evidence{"scaled-norm", {{"factor", factor}}}, factor}};
  if (std::abs(factor) < 1e-30 || !is_floating(symptom.pair.reference->dtype()) ||
      symptom.s.count < 2 || std::abs(factor - 1) < symptom.comparison.tolerance.gain / 2) {
    return std::nullopt;
  }
  // Any one number is a multiple of another.
  if (symptom.s.sketch_width > 0 && symptom.s.effective_rows * symptom.s.sketch_width < 4)
    return std::nullopt;
  if (varies_by_row(symptom.s, symptom.comparison.tolerance)) return std::nullopt;
  TensorPair rescaled = symptom.pair;
  rescaled.options.scale /= factor;
  if (!compare_aligned(symptom.in.executor, rescaled, symptom.alignment).passes())
    return std::nullopt;
  // Numbers that are about equal, as losses are, cannot tell a factor from a constant.
  if (symptom.s.sketch_width == 0) {
    const Residuals left(symptom);
    if (is_scalar(symptom) ? 4 * left.of_factor >= left.of_constant
                           : left.of_factor > left.of_constant + (1e-9 * left.total))
      return std::nullopt;
  }
  const Evidence scaled{
      "scale",
      {{"tensor", symptom.id}, {"factor", factor}, {"sizes", sizes_equal_to(symptom.in, factor)}}};
  const auto ranks = replica_group_of_size(symptom, factor);
  if (ranks.empty()) return {{Cause::scale, scaled, factor}};
  return {{Cause::extra_reduction,
           Evidence{"extra-reduction",
                    {{"scale", scaled}, {"axis", axis_of_group(symptom.in.candidate, ranks)}}},
           factor}};
}

std::optional<Explanation> test_scale_by_microbatch(const Symptom& symptom) {
  const Alignment& all = symptom.alignment;
  if (all.candidate.size() < 2 || symptom.pair.rows != nullptr ||
      symptom.s.count < 8 * std::ssize(all.candidate) ||
      !is_floating(symptom.pair.reference->dtype()))
    return std::nullopt;
  Alignment rescaled = all;
  std::vector<double> factors;
  for (std::size_t part = 0; part < all.candidate.size(); ++part) {
    Alignment one{.candidate = {all.candidate[part]}};
    for (const auto& link : all.links) {
      if (link.candidate != part) continue;
      one.links.push_back({one.reference.size(), 0, link.boxes});
      one.reference.push_back(all.reference[link.reference]);
    }
    const double factor = factors.emplace_back(
        factor_of(measure(symptom.in.executor, one, symptom.pair.options).front().statistics));
    if (!(factor > 1e-6)) return std::nullopt;
    for (Tile& tile : rescaled.candidate[part].tiles) {
      for (ShardSum& replica : tile.replicas) {
        for (Term& term : replica.terms) term.weight /= factor;
      }
    }
  }
  if (!compare_aligned(symptom.in.executor, symptom.pair, std::move(rescaled)).passes())
    return std::nullopt;
  const auto [least, most] = std::ranges::minmax(factors);
  return {{Cause::scale, Evidence{"scale-by-microbatch",
                                  {{"tensor", symptom.id}, {"least", least}, {"most", most}}}}};
}

std::vector<Evidence> sizes_equal_to(const CheckInput& in, double factor) {
  std::vector<Evidence> found;
  const auto equals = [&](double size) {
    return size > 1 && (is_about(factor, size) || is_about(factor * size, 1));
  };
  const bool inverse = factor < 1;
  std::set<NameRole> kinds = {NameRole::none};
  const auto add_axis = [&](NameRole kind, double size) {
    if (equals(size) && kinds.insert(kind).second)
      found.push_back(Evidence{"axis-size", {{"inverse", inverse}, {"axis", kind}}});
  };
  const Batches& batches = in.runs.samples.candidate;
  for (const Coordinate& at : in.candidate.axes(0)) add_axis(in.candidate.axis_role(at), at.size);
  add_axis(NameRole::data, batches.replicas);
  if (found.empty() && equals(static_cast<double>(in.candidate.files().size())))
    found.push_back(Evidence{"rank-count", {{"inverse", inverse}}});
  if (equals(static_cast<double>(batches.microbatches.size()) / batches.replicas))
    found.push_back(Evidence{"microbatch-count", {{"inverse", inverse}}});
  return found;
}

}  // namespace ttrace
