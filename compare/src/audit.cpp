#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "consistency.h"
#include "dropout_rates.h"
#include "notes.h"
#include "operations.h"
#include "scan.h"
#include "ttrace/compare.h"
#include "ttrace/trace.h"

namespace ttrace {
namespace {

/// With fewer drops in common, two masks could be the same by chance.
constexpr std::int64_t kFewestDrops = 16;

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
    const MaskAgreement agreement = compare_masks(masks.shards[a], masks.shards[b]);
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

    const std::string module = step_.candidate.module_of(author_of(step_.candidate, masks));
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

/// Says whether there was one. The waived ones before it are listed once for each module.
bool add_first_unwaived(std::vector<Finding> findings, const Rules& rules, Report& report) {
  for (Finding& finding : findings) {
    const auto reason = rules.waiver(finding);
    if (!reason) {
      report.findings.push_back(std::move(finding));
      report.verdict = Verdict::diverged;
      return true;
    }
    finding.explanation = *reason;
    if (std::ranges::count(report.waived, finding.module, &Finding::module) == 0)
      report.waived.push_back(std::move(finding));
  }
  return false;
}

}  // namespace

void audit_dropout(Report& report, const std::filesystem::path& reference,
                   const std::filesystem::path& candidate, const CompareOptions& options) {
  const Trace ours(reference);
  const Trace theirs(candidate);
  const Setting setting{.rules = options.rules, .margins = Margins(options.false_alarm_rate, 1000)};
  for (const std::string& stale : options.rules.unused()) std::erase(report.notes, stale);
  for (const int number : ours.steps()) {
    const Step step(ours.open(number), theirs.open(number), setting);
    verify_values(step.reference.files());
    verify_values(step.candidate.files());
    std::vector<Finding> findings;
    if (auto finding = Audit(step, report).first_fault()) findings.push_back(*finding);
    if (auto finding = check_recomputation(step)) findings.push_back(*finding);
    std::ranges::move(check_rates(step), std::back_inserter(findings));
    if (add_first_unwaived(std::move(findings), options.rules, report)) break;
  }
  std::ranges::move(options.rules.unused(), std::back_inserter(report.notes));
}

}  // namespace ttrace
