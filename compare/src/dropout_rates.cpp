#include "dropout_rates.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>

#include "operations.h"

namespace ttrace {
namespace {

constexpr std::string_view kRateFact = "dropout_rate:";

struct Drops {
  double dropped = 0;
  double seen = 0;
  const Tensor* first = nullptr;
  int calls = 0;
};

/// By the module that draws them. Replicas' masks count once.
std::map<std::string, Drops> count_drops(const Catalog& catalog) {
  std::map<std::string, Drops> all;
  for (const Tensor* masks : catalog.tensors()) {
    if (masks->id.role != Role::output || !masks->id.module.ends_with(kDropoutMark) ||
        !masks->missing().empty())
      continue;
    Drops& drops = all[catalog.module_of(author_of(catalog, *masks))];
    if (drops.first == nullptr) drops.first = masks;
    ++drops.calls;
    std::set<std::uint64_t> counted;
    for (const Shard& shard : masks->shards) {
      if (!counted.insert(shard.record->checksum).second) continue;
      const MaskAgreement own = compare_masks(shard, shard);
      drops.dropped += static_cast<double>(own.both_dropped);
      drops.seen += static_cast<double>(own.seen);
    }
  }
  return all;
}

/// Whether the candidate calls one of torch's dropout modules by this name.
bool calls_dropout_module(const Catalog& catalog, const std::string& module) {
  const CallNode* call = catalog.find_call(module, 0);
  if (call == nullptr || call->tensors.empty()) return false;
  const Shard& shard = call->tensors.front()->shards.front();
  const auto& calls = catalog.files().at(static_cast<std::size_t>(shard.rank)).calls();
  return calls.at(static_cast<std::size_t>(shard.record->call_row)).type == "Dropout";
}

/// Where one run drops, by the reference's names for its modules.
struct Dropouts {
  Dropouts(const Catalog& catalog, const Rules& rules)
      : masks(count_drops(catalog)), may_hide(!catalog.fact("dropout_flags").empty()) {
    for (const TraceFile& file : catalog.files()) {
      for (const auto& [key, value] : file.header().facts) {
        if (key.starts_with(kRateFact))
          fused[rules.rename(key.substr(kRateFact.size()))] = std::strtod(value.c_str(), nullptr);
      }
    }
  }

  std::map<std::string, Drops> masks;
  std::map<std::string, double> fused;
  bool may_hide;  ///< Its framework has kernels that drop without being an op.
};

Finding other_rate(const Step& step, const std::string& module, double ours, double theirs) {
  Finding finding{.module = module,
                  .phase = Phase::forward,
                  .step = step.reference.step(),
                  .subject = module,
                  .evidence = {fmt::format(
                      "its dropout drops {:.1f}% of the elements, and the reference's {:.1f}%",
                      100 * theirs, 100 * ours)},
                  .explanation = "the two runs' dropout rates differ"};
  for (const TraceFile& file : step.candidate.files()) finding.ranks.push_back(file.header().rank);
  return finding;
}

/// The two runs' masks differ, but should drop the same share.
std::optional<Finding> check_masks(const Step& step, const std::string& module, const Drops& ours,
                                   const Dropouts& theirs) {
  const bool draws = theirs.masks.contains(module);
  if ((!draws && !calls_dropout_module(step.candidate, module)) ||
      step.rules.ignores(ours.first->id)) {
    return std::nullopt;
  }
  const Drops other = draws ? theirs.masks.at(module) : Drops{.seen = ours.seen};
  const double rate = (ours.dropped + other.dropped) / (ours.seen + other.seen);
  // Channel dropout draws once for many elements, and ranks may share a stream.
  const Shape& shape = ours.first->shards.front().record->shape;
  const bool channels = shape.size() > 2 && !calls_dropout_module(step.reference, module);
  const double alike =
      2 * (channels ? static_cast<double>(element_count({shape.begin() + 2, shape.end()})) : 1);
  const double limit = step.setting.margins.deviations() *
                       std::sqrt(alike * rate * (1 - rate) * ((1 / ours.seen) + (1 / other.seen)));
  if (!(std::abs((ours.dropped / ours.seen) - (other.dropped / other.seen)) > limit))
    return std::nullopt;
  Finding finding = other_rate(step, module, ours.dropped / ours.seen, other.dropped / other.seen);
  finding.tensor = to_string(ours.first->id);
  if (draws) finding.operation = dropout_of(step.candidate, other.first->shards.front());
  return finding;
}

bool is_within(const std::string& module, const std::string& outer) {
  return outer.empty() || (module + ".").starts_with(outer + ".");
}

/// What `other` drops in place of `run`'s fused dropout in this module, unless that is the same.
/// It may do so in a module inside or around it, where `run` does not.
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
    const double share = drops.dropped / drops.seen;
    // A module's masks are counted together, so one among others cannot be measured.
    if (own != run.masks.end() ||
        !(std::abs(share - rate) > deviations * std::sqrt(2 * rate * (1 - rate) / drops.seen))) {
      return std::nullopt;
    }
    found = share;
  }
  return found || other.may_hide ? found : 0;
}

}  // namespace

MaskAgreement compare_masks(const Shard& a, const Shard& b) {
  MaskAgreement found;
  const Values first = a.values();
  const Values second = b.values();
  for (std::int64_t i = 0; i < std::min(a.record->bytes(), b.record->bytes()); ++i) {
    const auto ours = static_cast<std::int8_t>(first.data[i]);
    const auto theirs = static_cast<std::int8_t>(second.data[i]);
    found.both_dropped += ours < 0 && theirs < 0 ? 1 : 0;
    found.differing += ours * theirs < 0 ? 1 : 0;
    found.seen += ours * theirs != 0 ? 1 : 0;
  }
  return found;
}

std::vector<Finding> check_rates(const Step& step) {
  const Dropouts ours(step.reference, {});
  const Dropouts theirs(step.candidate, step.rules);
  std::vector<Finding> findings;
  for (const auto& [module, drops] : ours.masks) {
    if (auto finding = check_masks(step, module, drops, theirs)) findings.push_back(*finding);
  }
  const double deviations = step.setting.margins.deviations();
  const auto counts = [&](const std::string& module) {
    return !step.rules.ignores({.module = module, .role = Role::output});
  };
  for (const auto& [module, rate] : ours.fused) {
    const auto other = rate_in_place_of(module, ours, theirs, deviations);
    if (other && counts(module)) findings.push_back(other_rate(step, module, rate, *other));
  }
  for (const auto& [module, rate] : theirs.fused) {
    if (ours.fused.contains(module)) continue;
    const auto other = rate_in_place_of(module, theirs, ours, deviations);
    if (other && counts(module)) findings.push_back(other_rate(step, module, *other, rate));
  }
  return findings;
}

}  // namespace ttrace
