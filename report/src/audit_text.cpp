#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "phrases.h"
#include "ttrace/render.h"

namespace ttrace {
namespace {

/// In the order of `Invariant`.
constexpr std::array kInvariantWords = {
    "replicas agree",
    "shards do not repeat each other",
    "ranks get the samples that they should",
    "trainable parameters are stepped once and move, and frozen ones do not",
    "gradients start from zero",
    "the norm that clips is the gradients' own",
    "updates follow the optimizer's formula",
    "the next forward pass uses the update",
    "a recomputed forward pass equals the first",
    "dropout masks differ and agree where they must",
    "nothing overflows or is flushed to zero",
    "the gradients are the derivative of the loss"};
static_assert(kInvariantWords.size() == kInvariantNames.size());

/// The same line in many layers is listed once.
std::vector<std::string> ranking_lines(const Audit& audit) {
  constexpr std::size_t kMaxListed = 5;
  std::vector<std::string> lines;
  std::set<std::pair<std::string, std::string>> listed;
  for (const auto& [lost, depth] : audit.lost_digits) {
    if (listed.size() == kMaxListed || !listed.emplace(lost.op, lost.line).second) continue;
    lines.push_back(fmt::format(
        "  {}. {}, error {:.2g} ({:.0f} times the epsilon of {}), in {}, {}", listed.size(),
        lost.op, lost.error, lost.error / epsilon(lost.dtype), to_string(lost.dtype),
        lost.module.empty() ? "the model or around it" : lost.module,
        lost.line.empty() ? "in the backward pass" : "at " + lost.line));
  }
  lines.insert(lines.begin(), lines.empty()
                                  ? "No op loses more digits than its dtype explains."
                                  : "These ops lose more digits than their dtype explains:");
  return lines;
}

}  // namespace

std::string outcome_of(const Report& report) {
  if (!report.audit || report.verdict == Verdict::incomparable)
    return std::string(to_string(report.verdict));
  return report.verdict == Verdict::match ? "clean" : "faulty";
}

std::string audit_headline(const Audit& audit) {
  const auto held = std::ranges::count_if(
      audit.tested, [&](const auto& entry) { return !audit.broken.contains(entry.first); });
  return fmt::format("{} in {}", counted(held, "invariant held", "invariants held"),
                     counted(audit.steps, "step", "steps"));
}

std::vector<std::string> audit_lines(const Report& report) {
  const Audit& audit = report.audit.value();
  std::vector<std::string> lines;
  std::vector<std::string_view> untested;
  for (std::size_t i = 0; i < kInvariantWords.size() && report.verdict == Verdict::match; ++i) {
    const auto invariant = static_cast<Invariant>(i);
    if (audit.broken.contains(invariant)) continue;
    if (audit.tested.contains(invariant)) {
      lines.push_back(fmt::format("  {} ({})", kInvariantWords.at(i),
                                  counted(audit.tested.at(invariant), "test", "tests")));
    } else {
      untested.push_back(to_string(invariant));
    }
  }
  if (!untested.empty())
    lines.push_back(fmt::format("Not tested in this run: {}.", fmt::join(untested, ", ")));
  if (report.verdict == Verdict::match) {
    if (!report.exact) lines.emplace_back("`ttrace audit --exact` tests the derivative too.");
    lines.emplace_back(
        "An audit cannot see a wrong forward pass. `ttrace check` can, against a reference.");
  }
  if (audit.has_ranking) std::ranges::move(ranking_lines(audit), std::back_inserter(lines));
  return lines;
}

}  // namespace ttrace
