#include <cmath>

#include "checks/check.h"
#include "masks.h"

namespace ttrace {
namespace {

/// The masks that one module draws. Replicas' masks count once.
struct Drops {
  double dropped = 0;
  double seen = 0;
  const Tensor* first = nullptr;
  int calls = 0;

  [[nodiscard]] double rate() const { return dropped / seen; }
};

/// Where one run drops, by the reference's names for its modules.
struct Dropouts {
  Dropouts(const RunGraph& run, const Rules& rules) : may_hide(!run.info().dropout_flags.empty()) {
    for (const auto& [module, rate] : run.info().fused_dropout_rates)
      fused[rules.rename(module)] = rate;
    for (const Tensor* mask : run.tensors()) {
      if (mask->id.role != Role::output || !mask->id.module.ends_with(kDropoutModule) ||
          !mask->missing().empty())
        continue;
      Drops& drops = masks[run.module_of(run.producer_of(*mask))];
      if (drops.calls++ == 0) drops.first = mask;
      std::set<std::uint64_t> counted;
      for (const Shard& shard : mask->shards) {
        if (!counted.insert(shard.record->checksum).second) continue;
        const MaskAgreement own = compare_masks(shard, shard);
        drops.dropped += static_cast<double>(own.both_dropped);
        drops.seen += static_cast<double>(own.seen);
      }
    }
  }

  std::map<std::string, Drops> masks;
  std::map<std::string, double> fused;  ///< The rates inside larger ops, which show no mask.
  bool may_hide;  ///< Its framework has kernels that drop without being an op.
};

bool calls_dropout_module(const RunGraph& run, const std::string& module) {
  const CallNode* call = run.find_call(module, 0);
  if (call == nullptr || call->tensors.empty()) return false;
  const Shard& shard = call->tensors.front()->shards.front();
  const Call& made = shard.file->calls().at(static_cast<std::size_t>(shard.record->call_row));
  return run.info().role_of(NameOf::type, made.type) == NameRole::dropout;
}

Finding other_rate(const CheckInput& in, const std::string& module, double ours, double theirs) {
  return {.module = module,
          .phase = Phase::forward,
          .step = in.reference.step(),
          .ranks = in.candidate.ranks(),
          .cause = Cause::dropout,
          .subject = module,
          .evidence = {
              Evidence{"dropout-rate", {{"candidate", 100 * theirs}, {"reference", 100 * ours}}}}};
}

/// The two runs' masks differ, but should drop the same share.
std::optional<Finding> compare_drops(const CheckInput& in, const std::string& module,
                                     const Drops& ours, const Dropouts& theirs, double deviations) {
  const bool draws = theirs.masks.contains(module);
  if ((!draws && !calls_dropout_module(in.candidate, module)) ||
      in.runs.rules.ignores(ours.first->id)) {
    return std::nullopt;
  }
  const Drops other = draws ? theirs.masks.at(module) : Drops{.seen = ours.seen};
  const double rate = (ours.dropped + other.dropped) / (ours.seen + other.seen);
  // Channel dropout draws once for many elements, and ranks may share a random stream.
  const Shape& shape = ours.first->shard_shape();
  const bool channels = shape.size() > 2 && !calls_dropout_module(in.reference, module);
  const double alike =
      2 * (channels ? static_cast<double>(element_count({shape.begin() + 2, shape.end()})) : 1);
  const double limit =
      deviations * std::sqrt(alike * rate * (1 - rate) * ((1 / ours.seen) + (1 / other.seen)));
  if (!(std::abs(ours.rate() - other.rate()) > limit)) return std::nullopt;
  Finding finding = other_rate(in, module, ours.rate(), other.rate());
  finding.tensor = ours.first->id;
  if (draws) finding.operation = dropout_of(other.first->shards.front());
  return finding;
}

/// The rate at which `other` drops in place of `run`'s fused dropout in this module, unless it is
/// the same. It may do so in a module inside or around it, where `run` does not.
std::optional<double> rate_in_place_of(const std::string& module, const Dropouts& run,
                                       const Dropouts& other, double deviations) {
  const double rate = run.fused.at(module);
  const auto is_near = [&](const std::string& name) {
    return is_within(name, module) || is_within(module, name);
  };
  std::optional<double> found;
  for (const auto& [name, theirs] : other.fused) {
    if (name != module && (!is_near(name) || run.fused.contains(name))) continue;
    if (theirs == rate) return std::nullopt;
    found = theirs;
  }
  for (const auto& [name, drops] : other.masks) {
    const auto own = run.masks.find(name);
    if (!is_near(name) || (own != run.masks.end() && own->second.calls >= drops.calls)) continue;
    const double limit = deviations * std::sqrt(2 * rate * (1 - rate) / drops.seen);
    // A module's masks are counted together, so one among others cannot be measured.
    if (own != run.masks.end() || !(std::abs(drops.rate() - rate) > limit)) return std::nullopt;
    found = drops.rate();
  }
  return found || other.may_hide ? found : 0;
}

/// How many masks each module's own code and its dropout modules draw, without those beside a fused
/// dropout, for which they may stand.
std::map<std::string, int> mask_counts(const RunGraph& run, const Dropouts& own,
                                       const Dropouts& other) {
  std::map<std::string, int> counts;
  for (const auto& [module, drops] : own.masks) {
    const auto is_near = [&, &name = module](const auto& fused) {
      return is_within(name, fused.first) || is_within(fused.first, name);
    };
    if (std::ranges::any_of(own.fused, is_near) || std::ranges::any_of(other.fused, is_near))
      continue;
    const int call = run.producer_of(*drops.first);
    counts[calls_dropout_module(run, module) ? run.module_of(run.call(call).parent) : module] +=
        drops.calls;
  }
  return counts;
}

/// A dropout may move from a module to its parent, but none may be added or lost.
std::optional<Finding> other_count(const CheckInput& in, const Dropouts& ours,
                                   const Dropouts& theirs) {
  std::map<std::string, std::pair<int, int>> counts;
  for (const auto& [module, count] : mask_counts(in.reference, ours, theirs))
    counts[module].first = count;
  for (const auto& [module, count] : mask_counts(in.candidate, theirs, ours))
    counts[module].second = count;
  std::erase_if(counts, [&](const auto& entry) {
    const auto [reference, candidate] = entry.second;
    return reference == candidate || (reference == 0 && ours.may_hide) ||
           (candidate == 0 && theirs.may_hide) ||
           in.runs.rules.ignores({.module = entry.first, .role = Role::output});
  });
  int surplus = 0;
  for (const auto& [module, both] : counts) surplus += both.second - both.first;
  if (surplus == 0) return std::nullopt;
  const auto& [module, both] = *counts.begin();
  Finding finding = other_rate(in, module, 0, 0);
  finding.evidence = {Evidence{
      "dropout-count",
      {{"reference", both.first}, {"candidate", both.second}, {"more", both.second > both.first}}}};
  return finding;
}

}  // namespace

/// Each dropout must have the reference's rate, whether it shows a mask or is part of a larger op.
CheckResult check_dropout_rates(const CheckInput& in, Turn turn) {
  if (turn != Turn::dropout_rates) return {};
  const Dropouts ours(in.reference, {});
  const Dropouts theirs(in.candidate, in.runs.rules);
  const double deviations = in.results.tolerances.model().margins.deviations();
  std::vector<Finding> findings;
  for (const auto& [module, drops] : ours.masks) {
    if (auto finding = compare_drops(in, module, drops, theirs, deviations))
      findings.push_back(*finding);
  }
  const auto counts = [&](const std::string& module) {
    return !in.runs.rules.ignores({.module = module, .role = Role::output});
  };
  for (const auto& [module, rate] : ours.fused) {
    const auto other = rate_in_place_of(module, ours, theirs, deviations);
    if (other && counts(module)) findings.push_back(other_rate(in, module, rate, *other));
  }
  for (const auto& [module, rate] : theirs.fused) {
    if (ours.fused.contains(module)) continue;
    const auto other = rate_in_place_of(module, theirs, ours, deviations);
    if (other && counts(module)) findings.push_back(other_rate(in, module, *other, rate));
  }
  if (auto finding = findings.empty() ? other_count(in, ours, theirs) : std::nullopt)
    findings.push_back(*finding);
  return {std::move(findings)};
}

}  // namespace ttrace
