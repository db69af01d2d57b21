#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "consistency.h"
#include "notes.h"
#include "operations.h"
#include "scan.h"
#include "ttrace/compare.h"
#include "ttrace/trace.h"

namespace ttrace {
namespace {

/// With fewer drops in common, two masks could be the same by chance.
constexpr std::int64_t kFewestDrops = 16;

struct Agreement {
  std::int64_t both_dropped = 0;
  std::int64_t differing = 0;
  std::int64_t seen = 0;
};

Agreement compare_masks(const Shard& a, const Shard& b) {
  Agreement found;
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

struct Drops {
  double dropped = 0;
  double seen = 0;
  const Tensor* first = nullptr;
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
    std::set<std::uint64_t> counted;
    for (const Shard& shard : masks->shards) {
      if (!counted.insert(shard.record->checksum).second) continue;
      const Agreement own = compare_masks(shard, shard);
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

/// The two runs' masks differ, but should drop the same share.
std::optional<Finding> check_rates(const Step& step) {
  const auto theirs = count_drops(step.candidate);
  for (const auto& [module, ours] : count_drops(step.reference)) {
    const bool draws = theirs.contains(module);
    if ((!draws && !calls_dropout_module(step.candidate, module)) ||
        step.rules.ignores(ours.first->id))
      continue;
    const Drops other = draws ? theirs.at(module) : Drops{.seen = ours.seen};
    const double rate = (ours.dropped + other.dropped) / (ours.seen + other.seen);
    // Channel dropout draws once for many elements, and ranks may share a stream.
    const Shape& shape = ours.first->shards.front().record->shape;
    const bool channels = shape.size() > 2 && !calls_dropout_module(step.reference, module);
    const double alike =
        2 * (channels ? static_cast<double>(element_count({shape.begin() + 2, shape.end()})) : 1);
    const double limit =
        step.setting.margins.deviations() *
        std::sqrt(alike * rate * (1 - rate) * ((1 / ours.seen) + (1 / other.seen)));
    const double gap = std::abs((ours.dropped / ours.seen) - (other.dropped / other.seen));
    if (!(gap > limit)) continue;
    Finding finding{.module = module,
                    .phase = Phase::forward,
                    .step = step.reference.step(),
                    .subject = module,
                    .tensor = to_string(ours.first->id),
                    .evidence = {fmt::format(
                        "its dropout drops {:.1f}% of the elements, and the reference's {:.1f}%",
                        100 * other.dropped / other.seen, 100 * ours.dropped / ours.seen)},
                    .explanation = "the two runs' dropout rates differ"};
    for (const TraceFile& file : step.candidate.files())
      finding.ranks.push_back(file.header().rank);
    if (draws) finding.operation = dropout_of(step.candidate, other.first->shards.front());
    return finding;
  }
  return std::nullopt;
}

/// A fused kernel shows no mask, but is told its rate.
std::optional<Finding> check_fused_rates(const Step& step) {
  const auto ours = count_drops(step.reference);
  const auto theirs = count_drops(step.candidate);
  // Where a run draws masks, it does so in the module itself or in a child.
  const auto draws = [](const auto& drops, const std::string& module) {
    const auto child = drops.lower_bound(module.empty() ? "" : module + ".");
    return drops.contains(module) ||
           (child != drops.end() && (module.empty() || child->first.starts_with(module + ".")));
  };
  for (const CallNode& call : step.reference.calls()) {
    const std::string key = "dropout_rate:" + call.module;
    const std::string expected = step.reference.fact(key);
    const std::string found = step.candidate.fact(key);
    if (expected == found || step.candidate.find_call(call.module, call.index) == nullptr ||
        (expected.empty() && draws(ours, call.module)) ||
        (found.empty() && draws(theirs, call.module)) ||
        step.rules.ignores({.module = call.module, .role = Role::output})) {
      continue;
    }
    Finding finding{
        .module = call.module,
        .phase = Phase::forward,
        .step = step.reference.step(),
        .subject = call.module,
        .evidence = {fmt::format("its fused dropout has the rate {}, and the reference's {}",
                                 found.empty() ? "0" : found, expected.empty() ? "0" : expected)},
        .explanation = "the two runs' dropout rates differ"};
    for (const TraceFile& file : step.candidate.files())
      finding.ranks.push_back(file.header().rank);
    return finding;
  }
  return std::nullopt;
}

class Audit {
 public:
  Audit(const Step& step, Report& report) : step_(step), report_(report) {}

  /// Only the first is a root cause: after it, replicas no longer look like replicas.
  std::optional<Finding> first_fault() {
    for (const Tensor* masks : step_.candidate.tensors()) {
      if (masks->id.role != Role::output || !masks->id.module.ends_with(kDropoutMark)) continue;
      TensorId id = masks->id;
      id.role = Role::input;
      const Tensor* inputs = step_.candidate.find(id);
      if (inputs == nullptr || inputs->shards.size() != masks->shards.size() ||
          !inputs->missing().empty() || !masks->missing().empty() || step_.rules.ignores(id)) {
        continue;
      }
      ++report_.audited_masks;
      for (std::size_t b = 0; b < masks->shards.size(); ++b) {
        for (std::size_t a = b > kNeighbours ? b - kNeighbours : 0; a < b; ++a) {
          if (auto finding = check(*inputs, *masks, a, b)) return finding;
        }
      }
    }
    return std::nullopt;
  }

 private:
  /// Shards come by rank and microbatch, and those that share a sample lie near each other.
  static constexpr std::size_t kNeighbours = 256;

  /// Frameworks seed these alike by default, and the samples or positions are different ones.
  [[nodiscard]] bool hold_other_data(const Shard& a, const Shard& b) const {
    const auto& cells = step_.samples.candidate.cell_of;
    const auto context = [&](const Shard& shard) {
      const auto& axes =
          step_.candidate.files()[static_cast<std::size_t>(shard.rank)].header().axes;
      const auto found = std::ranges::find(axes, "cp", &Coordinate::axis);
      return found == axes.end() ? 0 : found->index;
    };
    return !cells.contains({a.lane, a.microbatch}) || !cells.contains({b.lane, b.microbatch}) ||
           cells.at({a.lane, a.microbatch}) != cells.at({b.lane, b.microbatch}) ||
           context(a) != context(b);
  }

  std::optional<Finding> check(const Tensor& inputs, const Tensor& masks, std::size_t a,
                               std::size_t b) {
    const Shard& ours = inputs.shards[a];
    const Shard& theirs = inputs.shards[b];
    if (ours.microbatch != theirs.microbatch || ours.record->shape != theirs.record->shape)
      return std::nullopt;
    const Agreement agreement = compare_masks(masks.shards[a], masks.shards[b]);
    const Sums sums = difference(ours.values(), theirs.values(), ours.record->stored().size());
    const bool replicas = sums.dd == 0;
    const bool shards = std::sqrt(sums.dd / sums.rr) > 8 * epsilon(step_.tolerances.format());
    const bool same = agreement.differing == 0 && agreement.both_dropped >= kFewestDrops;
    if (hold_other_data(ours, theirs)) {
      if (same) {
        add_note(report_,
                 "data- or context-parallel ranks draw the same dropout masks; seed each rank "
                 "apart if that is not intended");
      }
      return std::nullopt;
    }
    if (!(replicas && agreement.differing > 0) && !(shards && same)) return std::nullopt;

    const std::string& module =
        step_.candidate.call(step_.candidate.call(masks.call).parent).module;
    const std::string ranks = describe_ranks({ours.rank, theirs.rank});
    return Finding{
        .module = module,
        .phase = Phase::forward,
        .step = masks.id.step,
        .ranks = {ours.rank, theirs.rank},
        .cause = replicas ? Cause::replicas_disagree : Cause::shared_mask,
        .subject = module,
        .tensor = to_string(masks.id),
        .evidence = {replicas ? fmt::format("{} hold the same input to its dropout, but their "
                                            "masks differ in {} of {} places",
                                            ranks, agreement.differing, agreement.seen)
                              : fmt::format("{} hold different parts of the input to its dropout, "
                                            "and drop the same {} places",
                                            ranks, agreement.both_dropped)},
        .explanation = replicas ? "the random generators of replicas are out of step"
                                : "shards draw from one random stream, where each needs its own",
        .operation = dropout_of(step_.candidate, masks.shards[a])};
  }

  const Step& step_;
  Report& report_;
};

}  // namespace

void audit_dropout(Report& report, const std::filesystem::path& reference,
                   const std::filesystem::path& candidate, const CompareOptions& options) {
  const Trace ours(reference);
  const Trace theirs(candidate);
  const Setting setting{.rules = options.rules, .margins = Margins(options.false_alarm_rate, 1000)};
  for (const int number : ours.steps()) {
    const Step step(ours.open(number), theirs.open(number), setting);
    verify_values(step.reference.files());
    verify_values(step.candidate.files());
    auto finding = Audit(step, report).first_fault();
    if (!finding) finding = check_recomputation(step);
    if (!finding) finding = check_rates(step);
    if (!finding) finding = check_fused_rates(step);
    if (!finding) continue;
    const auto reason = options.rules.waiver(*finding);
    finding->explanation = reason.value_or(finding->explanation);
    (reason ? report.waived : report.findings).push_back(std::move(*finding));
    if (!reason) report.verdict = Verdict::diverged;
    return;
  }
}

}  // namespace ttrace
