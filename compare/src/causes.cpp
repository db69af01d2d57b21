#include "causes.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "explain.h"
#include "regression.h"
#include "scan.h"
#include "ttrace/trace.h"
#include "wording.h"

namespace ttrace {
namespace {

constexpr std::size_t kMostPermuted = 16;
constexpr int kMostLookalikes = 64;

std::vector<int> ranks_of(const Tensor& tensor) {
  std::set<int> ranks;
  for (const Shard& shard : tensor.shards) ranks.insert(shard.rank);
  return {ranks.begin(), ranks.end()};
}

/// The multiple of the reference that comes closest to the candidate.
double factor_of(const Statistics& s) {
  if (s.difference_norm == 0) return 1;
  if (s.reference_norm == 0) return 0;
  return 1 + (s.gain * std::pow(s.difference_norm / s.error / s.reference_norm, 2));
}

/// Each test fills in the cause and its evidence, and says whether it held.
class Tests {
 public:
  Tests(Step& step, const Step* previous, const Outcome& outcome, Finding& finding)
      : step_(step),
        previous_(previous),
        question_(outcome.question),
        fit_(step.aligned(outcome)),
        s_(fit_.statistics()),
        what_(in_words(outcome.id())),
        finding_(finding) {}

  bool non_finite() {
    if (s_.non_finite == 0) return false;
    return found(
        Cause::non_finite,
        fmt::format("{} has {} NaN or infinite values in one run only", what_, s_.non_finite),
        "this is the first place where one run overflows or is undefined");
  }

  bool zeros() {
    if (s_.reference_norm == 0) return false;
    std::vector<Shard> failing = question_.candidate->shards;
    std::erase_if(failing, [&](const Shard& shard) {
      return !std::ranges::binary_search(finding_.ranks, shard.rank);
    });
    if (finding_.ranks.empty() || !is_zero(failing)) return zero_microbatch();
    const bool update = question_.reference->id.role == Role::update;
    return found(Cause::zeros,
                 fmt::format("{} is all zeros on {}", what_, describe_ranks(finding_.ranks)),
                 update ? "the optimizer skipped this parameter"
                        : "it was never computed, or was cleared too early");
  }

  bool missing_reduction() {
    const Role role = question_.reference->id.role;
    if (role == Role::weight || role > Role::gradient || !replicas_differ(question_, fit_))
      return false;
    const auto summed = step_.aligner.search(question_, Search::diagnosis);
    if (!summed || !summed->passes() || !summed->hypothesis.candidate.partial())
      return weighted_sum();
    const auto& factors = summed->hypothesis.candidate.factors;
    const bool mean = std::ranges::any_of(
        factors, [](const auto& f) { return f.split.kind == Split::Kind::mean; });
    const auto ranks = summed_ranks(summed->alignment);
    return found(
        Cause::missing_reduction,
        fmt::format(
            "{} should hold the same values of {}, but differ, and their {} matches the reference",
            describe_ranks(ranks), what_, mean ? "mean" : "sum"),
        fmt::format("an all-reduce over {} is missing", name_group(step_.candidate, ranks)));
  }

  bool scale() {
    const double factor = factor_of(s_);
    if (question_.reference->id.role == Role::grad_norm && !replicas_differ(question_, fit_)) {
      finding_.factor = factor;
      return found(Cause::scale,
                   fmt::format("{} is {:#.4g} times the reference, although the gradients match",
                               what_, factor),
                   "the norm counts shards or replicas wrongly, or is taken of partial sums");
    }
    if (std::abs(factor) < 1e-30 || !is_floating(question_.reference->dtype()) || s_.count < 2 ||
        std::abs(factor - 1) < fit_.limits.gain / 2) {
      return false;
    }
    Question rescaled = question_;
    rescaled.options.scale /= factor;
    if (!judge(rescaled, fit_.hypothesis, fit_.alignment).passes()) return false;
    finding_.factor = factor;
    const std::string name = name_factor(step_, factor);
    const std::string evidence =
        fmt::format("{} is {:#.4g} times the reference{}", what_, factor, name);
    if (const auto ranks = replicas_numbering(factor); !ranks.empty()) {
      return found(
          Cause::extra_reduction, evidence,
          fmt::format("it is summed over {} once too often, or summed where it should be averaged",
                      name_group(step_.candidate, ranks)));
    }
    return found(Cause::scale, evidence, "a scale factor is wrong, missing or applied twice");
  }

  bool scale_by_microbatch() {
    const Alignment& all = fit_.alignment;
    if (all.candidate.size() < 2 || question_.rows != nullptr ||
        s_.count < 8 * std::ssize(all.candidate) || !is_floating(question_.reference->dtype()))
      return false;
    Alignment rescaled = all;
    std::vector<double> factors;
    for (std::size_t part = 0; part < all.candidate.size(); ++part) {
      Alignment one{.candidate = {all.candidate[part]}};
      for (const auto& link : all.links) {
        if (link.candidate != part) continue;
        one.links.push_back({one.reference.size(), 0, link.boxes});
        one.reference.push_back(all.reference[link.reference]);
      }
      const double factor =
          factors.emplace_back(factor_of(measure(one, question_.options).front().statistics));
      if (!(factor > 1e-6)) return false;
      for (Slot& slot : rescaled.candidate[part].slots) {
        for (Piece& version : slot.versions) {
          for (Term& term : version.terms) term.weight /= factor;
        }
      }
    }
    if (!judge(question_, fit_.hypothesis, std::move(rescaled)).passes()) return false;
    const auto [least, most] = std::ranges::minmax(factors);
    return found(
        Cause::scale,
        fmt::format("in each microbatch, {} is the reference times a factor of its own, from "
                    "{:#.3g} to {:#.3g}",
                    what_, least, most),
        "microbatches or ranks are weighted wrongly, as in a mean of means over unequal counts");
  }

  bool stale() {
    const std::string explanation =
        "a buffer is reused, or a value is taken from the wrong microbatch, step or layer";
    if (s_.error < 0.05 || !is_floating(question_.reference->dtype())) return false;
    if (const auto other = other_microbatch()) {
      return found(
          Cause::stale,
          fmt::format("{} holds what belongs to the reference's microbatch {}", what_, *other),
          explanation);
    }
    if (repeats_previous_step())
      return found(Cause::stale, fmt::format("{} is what it was in the step before", what_),
                   explanation);
    const Tensor* other = earlier_lookalike();
    return other != nullptr &&
           found(Cause::stale, fmt::format("{} holds {} instead", what_, in_words(other->id)),
                 explanation);
  }

  bool low_precision() {
    const auto format = hidden_format(*question_.candidate);
    if (!format || hidden_format(*question_.reference) || s_.error > 4 * epsilon(*format))
      return false;
    return found(Cause::low_precision,
                 fmt::format("{} is stored as {}, but has only the digits of {}", what_,
                             to_string(question_.candidate->dtype()), to_string(*format)),
                 "it is computed or reduced in a lower precision than its result");
  }

  bool permuted() {
    if (question_.reference->id.role == Role::weight && s_.error > 0.1 &&
        std::abs(s_.candidate_norm - s_.reference_norm) < 1e-6 * s_.reference_norm) {
      return found(
          Cause::permuted,
          fmt::format("{} has exactly the reference's norm, but its elements lie elsewhere", what_),
          "the weight was cut, ordered or transposed wrongly");
    }
    const auto order = best_order();
    if (order.empty()) return false;
    Alignment reordered = fit_.alignment;
    for (std::size_t a = 0; a < reordered.candidate.size(); ++a) {
      for (std::size_t s = 0; s < order.size(); ++s) {
        reordered.candidate[a].slots[s].versions =
            fit_.alignment.candidate[a].slots[order[s]].versions;
      }
    }
    if (!judge(question_, fit_.hypothesis, std::move(reordered)).passes()) return false;
    return found(Cause::permuted,
                 fmt::format("{} matches if the shards of {} change places", what_,
                             describe_ranks(finding_.ranks)),
                 "shards are held by the wrong ranks");
  }

  bool repeated_shard() {
    const auto repeats = [](const Assembly& assembly) {
      const auto sum = [](const Slot& slot) {
        return slot.versions.front().terms.front().shard.record->checksum;
      };
      return assembly.slots.size() > 1 &&
             std::ranges::all_of(assembly.slots, [&](const Slot& slot) {
               return sum(slot) == sum(assembly.slots[0]);
             });
    };
    const auto& assemblies = fit_.alignment.candidate;
    if (assemblies.empty() || !std::ranges::all_of(assemblies, repeats) ||
        is_constant(*question_.candidate))
      return false;
    return found(Cause::localized,
                 fmt::format("{} should hold different parts of {}, but hold the same values",
                             describe_ranks(ranks_of(*question_.candidate)), what_),
                 "every rank takes the same part, as when the rank's offset is missing");
  }

  bool replicas_disagree() {
    if (!replicas_differ(question_, fit_)) return false;
    const auto all = ranks_of(*question_.candidate);
    return found(Cause::replicas_disagree,
                 fmt::format("replicas of {} differ from each other; {} the reference", what_,
                             finding_.ranks == all ? "none equals"
                                                   : describe_ranks(finding_.ranks) + " left"),
                 "ranks that should compute or hold the same values do not");
  }

  bool localized() {
    const bool few = s_.rows >= 4 && s_.bad_rows * 4 <= s_.rows;
    if (!few && finding_.ranks != ranks_of(*question_.candidate)) {
      return found(Cause::localized,
                   fmt::format("{} differs on {} only", what_, describe_ranks(finding_.ranks)),
                   "only some ranks go wrong");
    }
    if (!few && (s_.rows < 16 || s_.clean_rows * 5 < s_.rows)) return false;
    return found(
        Cause::localized,
        fmt::format("{} differs in {} of its {} rows; {}", what_,
                    few ? s_.bad_rows : std::min(s_.differing_rows, s_.rows - s_.clean_rows),
                    s_.rows, worst_row()),
        "only certain tokens or rows go wrong, as with a wrong mask, offset or boundary");
  }

  bool unexplained() {
    return found(Cause::unexplained, fmt::format("{} differs throughout; {}", what_, worst_row()),
                 "no missing reduction, scale factor or shuffle of shards explains the difference");
  }

 private:
  bool found(Cause cause, std::string evidence, std::string explanation) {
    finding_.cause = cause;
    finding_.evidence.push_back(std::move(evidence));
    finding_.explanation = std::move(explanation);
    return true;
  }

  bool zero_microbatch() {
    const Alignment& all = fit_.alignment;
    for (const auto& link : all.links) {
      const auto& slots = all.candidate[link.candidate].slots;
      const auto empty = [](const Slot& slot) { return is_zero(slot.versions.front().holders); };
      if (link.reference != fit_.copies.front().worst_part || slots.empty() ||
          all.candidate.size() < 2 || !std::ranges::all_of(slots, empty))
        continue;
      return found(Cause::zeros,
                   fmt::format("{} is all zeros in microbatch {}", what_,
                               slots.front().versions.front().holders.front().microbatch),
                   "it is read from a buffer or cache that was never filled");
    }
    return false;
  }

  /// Clipping or averaging after a missing reduction scales each rank's part.
  bool weighted_sum() {
    const auto best = best_combination(fit_.alignment, question_.options);
    if (!best || s_.count < 8 * std::ssize(best->weights)) return false;
    const auto [least, most] = std::ranges::minmax(best->weights);
    if (least < most / 4 || !judge(question_, fit_.hypothesis, best->alignment).passes())
      return false;
    // Replicas that differ by a factor alone can be combined into anything.
    if (std::ranges::any_of(fit_.copies, [&](const Copy& copy) {
          return copy.statistics.angle < fit_.limits.error;
        }))
      return false;
    const auto ranks = summed_ranks(best->alignment);
    return found(
        Cause::missing_reduction,
        fmt::format("{} should hold the same values of {}, but differ, and match the reference "
                    "when added up with weights {:.3g}",
                    describe_ranks(ranks), what_, fmt::join(best->weights, ", ")),
        fmt::format("an all-reduce over {} is missing", name_group(step_.candidate, ranks)));
  }

  /// The ranks of a group that holds the tensor as replicas and has as many members as the factor.
  [[nodiscard]] std::vector<int> replicas_numbering(double factor) const {
    const Tensor& tensor = *question_.reference;
    const bool computed = tensor.id.role == Role::gradient ||
                          (tensor.call >= 0 && author_of(step_.reference, tensor) >= 0);
    if (!computed || fit_.alignment.candidate.empty() ||
        fit_.alignment.candidate.front().slots.empty())
      return {};
    const Piece& piece = fit_.alignment.candidate.front().slots.front().versions.front();
    std::map<std::string, std::set<int>> groups;
    const auto axes = [&](int rank) {
      return step_.candidate.files().at(static_cast<std::size_t>(rank)).header().axes;
    };
    const auto first = axes(piece.holders.front().rank);
    for (const Shard& holder : piece.holders) {
      groups["~all"].insert(holder.rank);
      for (const Coordinate& along : first) {
        const auto same_elsewhere = [&](const Coordinate& a, const Coordinate& b) {
          return a.axis == along.axis || a.axis == "ep" || a == b;
        };
        if (std::ranges::equal(first, axes(holder.rank), same_elsewhere))
          groups[along.axis].insert(holder.rank);
      }
    }
    for (const auto& [axis, ranks] : groups) {
      const auto size = static_cast<double>(ranks.size());
      if (piece.terms.size() == 1 && size > 1 && std::abs((factor / size) - 1) < 0.02)
        return {ranks.begin(), ranks.end()};
    }
    return {};
  }

  [[nodiscard]] std::optional<std::size_t> other_microbatch() const {
    const Alignment& all = fit_.alignment;
    const auto link =
        std::ranges::find(all.links, fit_.copies.front().worst_part, &Alignment::Link::reference);
    for (std::size_t other = 0; link != all.links.end() && other < all.reference.size(); ++other) {
      if (other == link->reference ||
          all.reference[other].shape != all.reference[link->reference].shape)
        continue;
      const Alignment one{
          {all.reference[other]}, {all.candidate[link->candidate]}, {{0, 0, link->boxes}}};
      if (judge(question_, fit_.hypothesis, one).passes()) return other;
    }
    return std::nullopt;
  }

  [[nodiscard]] bool repeats_previous_step() const {
    TensorId id = question_.candidate->id;
    --id.step;
    const Tensor* before = previous_ != nullptr ? previous_->candidate.find(id) : nullptr;
    const auto sum = [](const Shard& shard) { return shard.record->checksum; };
    return before != nullptr &&
           std::ranges::equal(before->shards, question_.candidate->shards, {}, sum, sum);
  }

  /// The like of this tensor in another layer, if that is what the candidate has here.
  [[nodiscard]] const Tensor* earlier_lookalike() const {
    const Tensor& tensor = *question_.reference;
    const std::string kind = kind_of(to_string(tensor.id));
    int tried = 0;
    for (const Tensor* other : step_.reference.tensors()) {
      if (other == &tensor || tensor.call < 0 || kind_of(to_string(other->id)) != kind ||
          !other->missing().empty())
        continue;
      if (++tried > kMostLookalikes) break;
      Question question = question_;
      question.reference = other;
      const auto fit = step_.aligner.test(question, fit_.hypothesis);
      if (fit && fit->passes()) return other;
    }
    return nullptr;
  }

  [[nodiscard]] std::string worst_row() const {
    const Copy& copy = fit_.copies.front();
    const bool batched = fit_.alignment.reference.size() > 1 && question_.rows == nullptr;
    return fmt::format(
        "the worst is at {}{}", to_string(copy.worst_index),
        batched ? fmt::format(" of the reference's microbatch {}", copy.worst_part) : "");
  }

  /// For each slot, the slot whose values fit there best. Empty if that is no permutation.
  [[nodiscard]] std::vector<std::size_t> best_order() const {
    const auto& assemblies = fit_.alignment.candidate;
    if (assemblies.empty()) return {};
    const std::size_t count = assemblies.front().slots.size();
    const auto interchangeable = [&](const Assembly& assembly) {
      return assembly.slots.size() == count &&
             std::ranges::all_of(assembly.slots, [&](const Slot& slot) {
               return shape_of(slot.region) == shape_of(assembly.slots[0].region) &&
                      slot.flat == assembly.slots[0].flat;
             });
    };
    if (count < 2 || count > kMostPermuted || !std::ranges::all_of(assemblies, interchangeable))
      return {};
    std::vector<std::size_t> order;
    for (std::size_t place = 0; place < count; ++place) {
      std::vector<double> errors;
      for (std::size_t source = 0; source < count; ++source) {
        Alignment trial = fit_.alignment;
        for (Assembly& assembly : trial.candidate) {
          assembly.slots = {{assembly.slots[place].region, assembly.slots[place].flat,
                             assembly.slots[source].versions}};
        }
        errors.push_back(measure(trial, question_.options).front().statistics.error);
      }
      order.push_back(static_cast<std::size_t>(std::ranges::min_element(errors) - errors.begin()));
    }
    return std::set(order.begin(), order.end()).size() == count ? order
                                                                : std::vector<std::size_t>();
  }

  Step& step_;
  const Step* previous_;
  const Question& question_;
  const Fit fit_;
  const Statistics& s_;
  std::string what_;
  Finding& finding_;
};

}  // namespace

void name_cause(Step& step, const Step* previous, const Outcome& outcome, Finding& finding) {
  Tests tests(step, previous, outcome, finding);
  if (const auto limit = outcome.question.replica_limit) {
    finding.statistic = "error";
    finding.error = outcome.replica_gap;
    finding.threshold = *limit;
    finding.ranks = ranks_of(*outcome.question.candidate);
    if (tests.replicas_disagree()) return;
  }
  for (const auto test : {&Tests::non_finite, &Tests::zeros, &Tests::missing_reduction,
                          &Tests::scale, &Tests::scale_by_microbatch, &Tests::permuted,
                          &Tests::stale, &Tests::low_precision, &Tests::repeated_shard,
                          &Tests::replicas_disagree, &Tests::localized, &Tests::unexplained}) {
    if ((tests.*test)()) break;
  }
}

}  // namespace ttrace
