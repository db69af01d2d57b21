#include "aligner.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "ttrace/limits.h"

namespace ttrace {
namespace {

using Groups = std::vector<std::vector<Shard>>;

/// A mean lets one replica's error hide, so it is inferred only for losses and the like.
constexpr std::int64_t kLargestMean = 4;
/// A layout whose first few rows are this close gets a full pass at once.
constexpr double kPromising = 0.25;

/// A module that a microbatch did not call leaves an empty tensor there.
std::optional<std::vector<Assembly>> assemble_all(const Groups& groups, const Guess& guess) {
  std::vector<Assembly> assemblies;
  for (const auto& shards : groups) {
    auto assembly = shards.empty() ? Assembly{.shape = {0}} : assemble(shards, guess);
    if (!assembly) return std::nullopt;
    assemblies.push_back(std::move(*assembly));
  }
  return assemblies;
}

/// Whether two groups make up the same shape under any guess, as most microbatches do.
bool are_alike(const std::vector<Shard>& a, const std::vector<Shard>& b) {
  return std::ranges::equal(a, b, [&](const Shard& x, const Shard& y) {
    return x.record->shape == y.record->shape && x.record->layout == y.record->layout &&
           x.record->range == y.record->range && x.lane - a.front().lane == y.lane - b.front().lane;
  });
}

/// The same assemblies without their slots, which are large and not needed to pair shapes.
std::optional<std::vector<Assembly>> outline_all(const Groups& groups,
                                                 const std::vector<bool>& like_previous,
                                                 const Guess& guess) {
  std::vector<Assembly> outlines;
  for (std::size_t i = 0; i < groups.size(); ++i) {
    const auto assembly = like_previous[i]    ? outlines.back()
                          : groups[i].empty() ? Assembly{.shape = {0}}
                                              : assemble(groups[i], guess);
    if (!assembly) return std::nullopt;
    outlines.push_back({.shape = assembly->shape});
  }
  return outlines;
}

/// Replicas that are all too small by their number also add up to the reference.
bool sums_equal_terms(const std::vector<Assembly>& assemblies) {
  for (const Assembly& assembly : assemblies) {
    for (const Slot& slot : assembly.slots) {
      const auto& terms = slot.versions.front().terms;
      const auto differs = [&](const Term& t) {
        return t.shard.record->checksum != terms[0].shard.record->checksum;
      };
      if (std::ranges::any_of(terms, differs)) return false;
    }
  }
  return true;
}

/// One run's guesses that give the same shapes.
struct Family {
  std::vector<Assembly> outlines;
  std::vector<Guess> guesses;
};

std::vector<Guess> follow_rule(Guess coarse, Split rule, std::size_t dims) {
  if (rule.dim < 0) rule.dim += static_cast<int>(dims);
  // The coarse guess only says which axis the rule is about; the others hold replicas.
  const Split marker{Split::Kind::sliced, rule.cuts() ? rule.dim : 0};
  int marked = 0;
  for (auto& [size, split] : coarse.factors) {
    if (split.cuts() && split != marker) return {};
    marked += split.cuts() ? 1 : 0;
    if (split.cuts()) split = rule;
  }
  if (marked != 1 && !coarse.factors.empty()) return {};
  return {std::move(coarse)};
}

/// Into how many parts a guess cuts each dim.
std::map<int, int> parts_by_dim(const Guess& guess) {
  std::map<int, int> parts;
  for (const auto& [size, split] : guess.factors) {
    if (split.cuts()) parts.try_emplace(split.dim, 1).first->second *= size;
  }
  return parts;
}

bool have_one_shape(const std::vector<Shard>& shards) {
  return std::ranges::all_of(
      shards, [&](const Shard& shard) { return shard.record->shape == shards[0].record->shape; });
}

/// Only shapes that `fit` are refined and kept, since many ranks can be read in very many ways.
template <typename Fits>
std::vector<Family> families(const Groups& groups, Trust trust, Freedom freedom,
                             const std::optional<Split>& rule, Fits fit) {
  const auto first =
      std::ranges::find_if(groups, [](const auto& shards) { return !shards.empty(); });
  if (first == groups.end())
    return {{assemble_all(groups, {}).value_or(std::vector<Assembly>()), {Guess{}}}};
  const Shape& local = first->front().record->shape;
  freedom.means = freedom.means || (freedom.sums && element_count(local) <= kLargestMean);
  std::vector<bool> like_previous(groups.size());
  for (std::size_t i = 1; i < groups.size(); ++i)
    like_previous[i] = are_alike(groups[i], groups[i - 1]);
  std::vector<Family> found;
  std::size_t total = 0;
  const int count = count_positions(free_positions(*first, trust));
  // Even shards make up the same shape in any order, so one guess that misfits rules out its like.
  const bool even = !rule && std::ranges::all_of(groups, have_one_shape);
  std::set<std::map<int, int>> misfits;
  for (Guess& coarse : coarse_guesses(count, std::max<std::size_t>(local.size(), rule ? 1 : 0))) {
    if (misfits.contains(parts_by_dim(coarse))) continue;
    coarse.trust = trust;
    auto guesses = rule ? follow_rule(coarse, *rule, local.size()) : std::vector{coarse};
    auto outlines =
        guesses.empty() ? std::nullopt : outline_all(groups, like_previous, guesses.front());
    if (!outlines) continue;
    if (!fit(*outlines)) {
      if (even) misfits.insert(parts_by_dim(coarse));
      continue;
    }
    if (!rule) guesses = refinements(coarse, local, freedom);
    total += guesses.size();
    if (total > kMostGuesses) throw TooManyGuesses();
    if (!guesses.empty()) found.push_back({std::move(*outlines), std::move(guesses)});
  }
  return found;
}

bool differ_in_one_dim(const Shape& a, const Shape& b) {
  if (a.size() != b.size()) return false;
  int differing = 0;
  for (std::size_t dim = 0; dim < a.size(); ++dim) differing += a[dim] != b[dim] ? 1 : 0;
  return differing == 1;
}

/// Where neighbouring rows are alike, a wrong layout can pass too, if barely.
bool is_convincing(const Fit& fit) {
  return fit.passes() && fit.statistics().error <= fit.limits.error / 3;
}

/// A sum of replicas that went apart often points the right way too, but it is too long.
bool is_closer(const Fit& fit, const Fit& other) {
  const Statistics& ours = fit.statistics();
  const Statistics& theirs = other.statistics();
  const bool sums = fit.hypothesis.candidate.partial() && !other.hypothesis.candidate.partial();
  return ours.angle < (0.8 * theirs.angle) - 1e-6 &&
         (!sums || ours.error < theirs.error || ours.angle < fit.limits.error);
}

}  // namespace

Fit judge(const Question& question, Hypothesis hypothesis, Alignment alignment) {
  Fit fit{.hypothesis = std::move(hypothesis), .alignment = std::move(alignment)};
  fit.copies = measure(fit.alignment, question.options);
  const auto excess = [&](const Copy& copy) {
    return question.limits(copy.statistics).excess(copy.statistics);
  };
  std::iter_swap(fit.copies.begin(), std::ranges::max_element(fit.copies, {}, excess));
  fit.limits = question.limits(fit.statistics());
  fit.excess = excess(fit.copies.front());
  return fit;
}

Groups Aligner::group(const Question& question, bool of_reference) const {
  const Tensor& tensor = *(of_reference ? question.reference : question.candidate);
  if (!is_activation(tensor.id.role)) return {tensor.shards};
  if (question.rows != nullptr) return question.rows->group(tensor, of_reference);
  return (of_reference ? samples_.reference : samples_.candidate).group(tensor);
}

std::optional<Alignment> Aligner::pair(const Question& question, const Batching& batching,
                                       std::vector<Assembly> reference,
                                       std::vector<Assembly> candidate) const {
  if (question.rows != nullptr) return question.rows->pair(reference, candidate);
  if (is_activation(question.reference->id.role)) {
    return pair_cells(samples_, batching, std::move(reference), std::move(candidate), paddings_);
  }
  const Shape& ours = reference.front().shape;
  const Shape& theirs = candidate.front().shape;
  if (ours != theirs && !(question.may_be_padded && differ_in_one_dim(ours, theirs)))
    return std::nullopt;
  return Alignment::of(std::move(reference.front()), std::move(candidate.front()));
}

std::optional<Alignment> Aligner::align(const Question& question,
                                        const Hypothesis& hypothesis) const {
  auto reference = assemble_all(group(question, true), hypothesis.reference);
  auto candidate = assemble_all(group(question, false), hypothesis.candidate);
  if (!reference || !candidate) return std::nullopt;
  if (hypothesis.candidate.partial() && hypothesis.candidate.trust != Trust::nothing &&
      !is_backward(question.reference->id.role) && !hypothesis.reference.partial() &&
      sums_equal_terms(*candidate)) {
    return std::nullopt;
  }
  return pair(question, hypothesis.batching, std::move(*reference), std::move(*candidate));
}

std::optional<Fit> Aligner::test(const Question& question, const Hypothesis& hypothesis) const {
  auto alignment = align(question, hypothesis);
  return alignment ? std::optional(judge(question, hypothesis, std::move(*alignment)))
                   : std::nullopt;
}

std::vector<Hypothesis> Aligner::hypotheses(const Question& question, Search mode) const try {
  const TensorId& id = question.reference->id;
  const bool activation = is_activation(id.role);
  // What the optimizer is handed is never a partial sum.
  const Freedom freedom{.sums = activation && is_floating(question.reference->dtype()),
                        .any_stride = activation};
  std::size_t dims = 0;
  for (const Shard& shard : question.reference->shards)
    dims = std::max(dims, shard.record->shape.size());
  const bool by_sample = activation && question.rows == nullptr;
  const auto ways = by_sample ? batchings(samples_, dims) : std::vector<Batching>(1);

  const auto ours = families(group(question, true), Trust::all, freedom, std::nullopt,
                             [](const auto&) { return true; });
  const auto fit = [&](const auto& outlines) {
    return std::ranges::any_of(ways, [&](const Batching& batching) {
      return std::ranges::any_of(ours, [&](const Family& r) {
        return pair(question, batching, r.outlines, outlines).has_value();
      });
    });
  };
  std::vector<Family> theirs;
  if (mode == Search::diagnosis) {
    theirs = families(group(question, false), Trust::all_but_replicas, {true, true, activation},
                      std::nullopt, fit);
  } else {
    auto rule = rules_.layout(id);
    if (rule && rule->partial() && !activation) rule.reset();
    theirs =
        families(group(question, false), rule ? Trust::nothing : Trust::all, freedom, rule, fit);
  }

  std::vector<Hypothesis> found;
  for (const Batching& batching : ways) {
    for (const Family& r : ours) {
      for (const Family& c : theirs) {
        if (!pair(question, batching, r.outlines, c.outlines)) continue;
        for (const Guess& r_guess : r.guesses) {
          for (const Guess& c_guess : c.guesses) {
            found.push_back({r_guess, c_guess, batching});
            if (mode == Search::quick) return found;
            if (found.size() > kMostGuesses) throw TooManyGuesses();
          }
        }
      }
    }
  }
  return found;
} catch (const TooManyGuesses&) {
  throw TooManyGuesses(to_string(question.reference->id));
}

std::optional<std::pair<double, double>> Aligner::probe(const Question& question,
                                                        const Hypothesis& hypothesis) const {
  const auto alignment = align(question, hypothesis);
  if (!alignment) return std::nullopt;
  MeasureOptions few_rows = question.options;
  few_rows.probe = true;
  std::pair<double, double> worst;
  for (const Copy& copy : measure(*alignment, few_rows)) {
    const Statistics& s = copy.statistics;
    worst.first = std::max(worst.first, s.non_finite > 0 ? 1e30 : std::min(s.error, 1e30));
    worst.second = std::max(worst.second, s.non_finite > 0 ? 1 : s.angle);
  }
  return worst;
}

bool Aligner::differ_by_padding(const Shape& reference, const Shape& candidate) const {
  for (std::size_t dim = 0; dim < std::min(reference.size(), candidate.size()); ++dim) {
    if (paddings_.contains({reference[dim], candidate[dim]})) return true;
  }
  return false;
}

bool Aligner::is_familiar(const Guess& guess) const {
  return std::ranges::all_of(guess.factors, [&](const Guess::Factor& factor) {
    return !factor.split.cuts() || confirmed_.contains(factor);
  });
}

/// Among many layouts, an odd one comes a little closer to a wrong tensor by chance.
bool Aligner::is_likelier(const Fit& fit, const Fit& other) const {
  const Guess& ours = fit.hypothesis.candidate;
  const Guess& theirs = other.hypothesis.candidate;
  if (is_familiar(ours) == is_familiar(theirs) || ours.partial() || theirs.partial())
    return is_closer(fit, other);
  const Fit& odd = is_familiar(ours) ? other : fit;
  const Fit& usual = is_familiar(ours) ? fit : other;
  const bool odd_it_is =
      odd.statistics().error < usual.statistics().error / 2 ||
      odd.statistics().angle < std::min(odd.limits.error, usual.statistics().angle / 2);
  return odd_it_is != is_familiar(ours);
}

std::optional<Fit> Aligner::search(const Question& question, Search mode) {
  const TensorId& id = question.reference->id;
  const std::string kind = kind_of(to_string(id));
  std::optional<Fit> closest;
  if (remembered_.contains(kind) && mode <= Search::layout && !rules_.layout(id)) {
    closest = test(question, remembered_[kind]);
    if (closest && (is_convincing(*closest) || mode != Search::thorough)) return closest;
  }
  const auto has_passed = [&] { return closest && closest->passes() && mode != Search::closest; };
  const auto accept = [&](const Hypothesis& hypothesis) {
    auto fit = test(question, hypothesis);
    if (!fit) return false;
    const bool passes = fit->passes() && mode != Search::closest;
    if (has_passed() && !(passes && fit->statistics().error < closest->statistics().error / 2))
      return false;
    if (passes && mode <= Search::layout && hypothesis.candidate.trust == Trust::all) {
      remembered_[kind] = hypothesis;
      const auto& factors = hypothesis.candidate.factors;
      if (is_activation(id.role)) confirmed_.insert(factors.begin(), factors.end());
    }
    if (passes || !closest || is_likelier(*fit, *closest)) closest = std::move(fit);
    return passes && (is_convincing(*closest) || mode != Search::thorough);
  };

  struct Probe {
    const Hypothesis* hypothesis;
    double error = 0;
    double angle = 0;
    bool tested = false;
  };
  const auto all = hypotheses(question, mode);
  if (all.size() == 1 && mode == Search::quick) return test(question, all.front());
  std::vector<Probe> probes;
  for (const Hypothesis& hypothesis : all) {
    const auto seen = all.size() == 1 ? std::pair(0.0, 0.0) : probe(question, hypothesis);
    if (!seen) continue;
    const double worth = has_passed() ? closest->statistics().error / 2 : kPromising;
    const bool promising = seen->first < worth && mode != Search::closest;
    if (promising && accept(hypothesis)) return closest;
    probes.push_back({&hypothesis, seen->first, seen->second, promising});
  }
  if (probes.empty() || mode == Search::likely || has_passed()) return closest;

  // A few rows cannot tell layouts apart that are about as close, so each of those gets a full
  // pass. Where the closest is far off, the tensor is noise or wrong, and any layout will do.
  const double least = std::ranges::min(probes, {}, &Probe::error).error;
  const double narrowest = std::ranges::min(probes, {}, &Probe::angle).angle;
  int far_passes = 0;
  for (Probe& tried : probes) {
    const bool near = tried.error <= (2 * least) + 1e-6 || tried.angle <= (1.1 * narrowest) + 1e-6;
    if (tried.tested || !near) continue;
    if (tried.error > 0.5 && tried.angle > 0.5 && ++far_passes > 4 && tried.error > least) continue;
    tried.tested = true;
    if (accept(*tried.hypothesis)) return closest;
  }
  if (closest && !has_passed() && !is_familiar(closest->hypothesis.candidate)) {
    std::erase_if(probes, [&](const Probe& tried) {
      return tried.tested || !is_familiar(tried.hypothesis->candidate);
    });
    if (!probes.empty()) accept(*std::ranges::min(probes, {}, &Probe::angle).hypothesis);
  }
  return closest;
}

std::string Aligner::describe(const Question& question, const Hypothesis& hypothesis) const {
  std::vector<std::string> parts;
  const Guess& guess = hypothesis.candidate;
  for (const auto& [size, split] : guess.factors) {
    parts.push_back(fmt::format("{} over {} ({})", to_string(split), size,
                                guess.trust == Trust::nothing ? "rule" : "inferred"));
  }
  const Entry& record = *question.candidate->shards.front().record;
  for (const auto& [at, split] : guess.trust == Trust::nothing ? Layout() : record.layout) {
    parts.push_back(fmt::format("{} over {} (declared)", to_string(split), at.axis));
  }
  if (record.flat) parts.emplace_back("flat ranges (declared)");
  if (question.rows != nullptr) {
    parts.emplace_back("chosen rows (inferred)");
  } else if (is_activation(record.id.role) && !samples_.partners) {
    const Batching& batching = hypothesis.batching;
    const bool has_dim = batching.kind <= Batching::Kind::batch_minor;
    parts.push_back(has_dim ? fmt::format("batch on dim {} (inferred)", batching.dim)
                            : "no batch dim (inferred)");
  }
  return parts.empty() ? "whole" : fmt::format("{}", fmt::join(parts, ", "));
}

}  // namespace ttrace
