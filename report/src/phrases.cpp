#include "phrases.h"

#include <fmt/format.h>

#include <array>
#include <cctype>
#include <set>

#include "ttrace/render.h"

namespace ttrace {
namespace {

std::string percent(double share) {
  if (share > 0 && share < 1e-7) return fmt::format("{:.2g}", share);
  return share < 0.1 ? fmt::format("{:.2g}%", 100 * share) : fmt::format("{:.0f}%", 100 * share);
}

std::vector<std::string> sensitivity_lines(const Sensitivity& sensitivity) {
  std::vector<std::string> lines = {"The smallest fault that a typical tensor would have shown:"};
  for (const PhaseSensitivity& phase : sensitivity.phases) {
    lines.push_back(fmt::format("  {}: a scale error of {} or an error of {}",
                                to_string(phase.phase), percent(phase.scale),
                                percent(phase.error)));
  }
  const auto noisy = std::ssize(sensitivity.noisy);
  const std::string but =
      fmt::format(", but for {} too noisy to judge", counted(noisy, "that is", "that are"));
  lines.push_back(fmt::format(
      "Every activation and gradient would have shown a scale error of {} or an error of {}{}.",
      percent(sensitivity.scale), percent(sensitivity.error), noisy == 0 ? "" : but));
  return lines;
}

std::string source_of_thresholds(const Report& report) {
  if (report.exact) {
    double largest = 0;
    for (const ComparedTensor& tensor : report.compared) {
      if (tensor.phase != Phase::setup && tensor.phase != Phase::optimizer)
        largest = std::max(largest, tensor.statistics.error);
    }
    return fmt::format(
        "On float64 twins, the largest error of an activation or gradient is {:.2g}.", largest);
  }
  if (report.calibration_runs == 0 && report.tight)
    return "Every tensor is so far within round-off that no calibration was needed.";
  if (report.calibration_runs == 0)
    return "Thresholds are a priori; `ttrace record --calibrate` on the reference tightens them.";
  return fmt::format("Thresholds are calibrated on {}.",
                     counted(report.calibration_runs, "jittered run", "jittered runs"));
}

std::string allowance_line(const std::map<Allowance, AllowanceUse>& allowances) {
  constexpr std::array kWords = {"its coarser dtype", "its sums over ranks", "drift of the weights",
                                 "inherited error", "kinks"};
  std::vector<std::string> parts;
  for (const auto& [allowance, use] : allowances) {
    parts.push_back(fmt::format(
        "{} ({}, up to {:.{}f} times)", kWords.at(static_cast<std::size_t>(allowance)),
        counted(use.tensors, "tensor", "tensors"), use.factor, use.factor < 10 ? 1 : 0));
  }
  return fmt::format("The candidate was allowed more for {}.", fmt::join(parts, ", "));
}

std::vector<std::string> translation_lines(const Report& report) {
  constexpr std::size_t kMaxListed = 24;
  std::vector<std::string> lines;
  if (const auto& p = report.log_probabilities) {
    lines.push_back(fmt::format(
        "The log-probabilities of {} differ by {:.2g} on average and by up to {:.2g}; KL {:.2g}.",
        counted(p->tokens, "token", "tokens"), p->mean, p->largest, p->kl));
  }
  if (report.mapping.empty()) return lines;
  lines.emplace_back("The candidate's weights are made of the reference's like this:");
  for (const Conversion& conversion :
       std::span(report.mapping).first(std::min(report.mapping.size(), kMaxListed)))
    lines.push_back(fmt::format("  {} = {}", conversion.name, to_string(conversion)));
  if (report.mapping.size() > kMaxListed)
    lines.push_back(
        fmt::format("  and {} more; --write-rules lists all", report.mapping.size() - kMaxListed));
  return lines;
}

std::string brief_match(const Report& report) {
  std::string text = counted(std::ssize(report.compared), "tensor agrees", "tensors agree");
  if (!report.skipped.empty())
    text += fmt::format(", {} not compared", with_commas(std::ssize(report.skipped)));
  if (!report.waived.empty())
    text += ", " + counted(std::ssize(report.waived), "finding waived", "findings waived");
  if (report.sensitivity.scale > 0)
    text += fmt::format("; a scale error of {} would typically show",
                        percent(report.sensitivity.typical_scale));
  if (report.exact) return text + (report.dtype == DType::f64 ? " (exact)" : " (exact in part)");
  return report.calibration_runs > 0 || report.tight ? text : text + " (not calibrated)";
}

}  // namespace

std::string with_commas(std::int64_t number) {
  std::string digits = std::to_string(number);
  for (auto at = std::ssize(digits) - 3; at > 0; at -= 3)
    digits.insert(static_cast<std::size_t>(at), 1, ',');
  return digits;
}

std::string counted(std::int64_t number, std::string_view one, std::string_view many) {
  return fmt::format("{} {}", with_commas(number), number == 1 ? one : many);
}

std::string shouted(std::string_view outcome) {
  std::string word(outcome);
  for (char& letter : word) letter = static_cast<char>(std::toupper(letter));
  return word;
}

std::string headline(const Finding& finding) {
  return fmt::format("step {}, {}: {}", finding.step, to_string(finding.phase),
                     finding.subject.empty() ? "the whole model" : finding.subject);
}

std::vector<std::string> evidence_lines(const Finding& finding) {
  std::vector<std::string> lines;
  if (const auto& excess = finding.excess) {
    constexpr std::array kWords = {"error", "scale error", "worst row's error"};
    lines.push_back(fmt::format("{} {:.2g}, where round-off allows {:.2g}",
                                kWords.at(static_cast<std::size_t>(excess->statistic)),
                                excess->value, excess->threshold));
  }
  std::ranges::move(evidence_of(finding), std::back_inserter(lines));
  if (const auto& op = finding.operation) {
    lines.push_back(fmt::format("the first op that diverges is {}{}", op->name,
                                op->line.empty() ? "" : ", at " + op->line));
    if (!op->collectives.empty()) {
      lines.push_back(fmt::format("its collectives: {}", fmt::join(op->collectives, "; ")));
    } else if (finding.cause == Cause::missing_reduction) {
      lines.emplace_back("its own code makes no collective in this pass");
    }
  }
  return lines;
}

std::string match_headline(const Report& report) {
  if (report.audit) return audit_headline(*report.audit);
  std::set<int> steps;
  for (const ComparedTensor& tensor : report.compared) steps.insert(tensor.id.step);
  return fmt::format("{} in {} within round-off",
                     counted(std::ssize(report.compared), "tensor", "tensors"),
                     counted(std::ssize(steps), "step agree", "steps agree"));
}

std::vector<std::string> coverage_lines(const Report& report) {
  if (report.verdict == Verdict::incomparable) return {};
  if (report.audit) return audit_lines(report);
  if (report.verdict == Verdict::diverged) {
    const auto matching = std::ranges::count(report.compared, true, &ComparedTensor::matches);
    auto lines = translation_lines(report);
    lines.push_back(fmt::format(
        "{}; {} here or downstream.", counted(matching, "tensor matches", "tensors match"),
        counted(std::ssize(report.compared) - matching, "differs", "differ")));
    return lines;
  }
  std::vector<std::string> lines;
  if (report.sensitivity.scale != 0) {
    lines = sensitivity_lines(report.sensitivity);
  } else if (!report.sensitivity.noisy.empty()) {
    lines.emplace_back("Every activation and gradient is too noisy to judge.");
  }
  lines.push_back(source_of_thresholds(report));
  if (report.sketched)
    lines.emplace_back(
        "Large tensors were compared as sketches; the figures above allow for that.");
  if (!report.allowances.empty()) lines.push_back(allowance_line(report.allowances));
  if (report.audited_masks > 0) {
    lines.push_back(fmt::format("With dropout on, {} consistent across ranks.",
                                counted(report.audited_masks, "mask is", "masks are")));
  }
  if (!report.skipped.empty()) {
    const Skip& first = report.skipped.front();
    lines.push_back(fmt::format("{} not compared; --json lists them. The first is {}: {}.",
                                counted(std::ssize(report.skipped), "tensor was", "tensors were"),
                                to_string(first.id), to_text(first.reason)));
  }
  std::ranges::move(translation_lines(report), std::back_inserter(lines));
  return lines;
}

std::string brief(const Report& report) {
  if (const auto problem = problem_of(report)) return problem->summary;
  if (report.verdict == Verdict::match)
    return report.audit ? audit_headline(*report.audit) : brief_match(report);
  if (report.findings.empty()) return "";
  const Finding& first = report.findings.front();
  const auto others = report.findings.size() - 1;
  return fmt::format("{} ({}){}", headline(first), to_string(first.cause),
                     others == 0 ? "" : fmt::format(", and {} more", others));
}

std::string brief(const GateReport& gate) {
  if (gate.problem) return "no candidate was checked";
  const auto count = [&](Verdict verdict) {
    return std::ranges::count(gate.candidates, verdict,
                              [](const auto& candidate) { return candidate.report.verdict; });
  };
  const bool audits = std::ranges::any_of(
      gate.candidates, [](const auto& candidate) { return candidate.report.audit.has_value(); });
  const char* verb = count(Verdict::match) == 1 ? "matches" : "match";
  if (audits) verb = "passed";
  std::string text =
      fmt::format("{} of {} {}", count(Verdict::match),
                  counted(std::ssize(gate.candidates), "candidate", "candidates"), verb);
  if (const auto n = count(Verdict::diverged); n > 0)
    text += fmt::format(", {} {}", n, audits ? "failed" : "diverged");
  if (const auto n = count(Verdict::incomparable); n > 0)
    text += fmt::format(", {} could not be compared", n);
  return text;
}

bool needs_reading(const GateReport& gate, const Report& report) {
  return !gate.problem &&
         (report.verdict != Verdict::match || !report.waived.empty() || !notes_of(report).empty());
}

GateReport gate_of(const Report& report) {
  return {.candidates = {{.name = "candidate", .report = report}}};
}

}  // namespace ttrace
