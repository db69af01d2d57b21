#include <fmt/format.h>

#include "escape.h"
#include "phrases.h"
#include "ttrace/render.h"

namespace ttrace {
namespace {

/// GitHub takes comments of up to 65,536 characters.
constexpr std::size_t kLongestComment = 60'000;
constexpr std::size_t kLongestBlock = 8'000;

std::string badge(Verdict verdict) {
  if (verdict == Verdict::match) return "✅ match";
  return verdict == Verdict::diverged ? "❌ diverged" : "⚠️ could not compare";
}

std::string badge(const Report& report) {
  if (!report.audit || report.problem) return badge(report.verdict);
  return (report.verdict == Verdict::match ? "✅ " : "❌ ") + outcome_of(report);
}

/// Nothing in a code block is markup, and no line can close a fence that is longer than itself.
std::string fenced(std::string text) {
  if (text.size() > kLongestBlock)
    text =
        text.substr(0, text.rfind('\n', kLongestBlock) + 1) + "(the other reports have the rest)\n";
  std::string fence = "```";
  while (text.find(fence) != std::string::npos) fence += '`';
  return fmt::format("{0}text\n{1}{0}\n", fence, text);
}

std::string lead_of(const Report& report) {
  if (report.problem || report.findings.empty()) return "Result: " + escape_markdown(brief(report));
  const Finding& first = report.findings.front();
  return fmt::format("In {}<br>Cause: {}", escape_markdown(headline(first)),
                     escape_markdown(explanation_of(first)));
}

}  // namespace

std::string to_markdown(const Report& report) {
  return fmt::format("### ttrace: {}\n\n{}\n\n{}", badge(report), lead_of(report),
                     fenced(to_text(report)));
}

std::string to_markdown(const GateReport& gate) {
  if (gate.problem) return to_markdown(Report{.problem = gate.problem});
  std::string text = fmt::format(
      "### ttrace: {}\n\n{}.\n\n| Verdict | Candidate | What was found |\n|---|---|---|\n",
      badge(gate.verdict()), brief(gate));
  for (const auto& candidate : gate.candidates) {
    text += fmt::format("| {} | {} | {} |\n", badge(candidate.report),
                        escape_markdown(candidate.name), escape_markdown(brief(candidate.report)));
  }
  for (const auto& candidate : gate.candidates) {
    if (!needs_reading(gate, candidate.report)) continue;
    const std::string details =
        fmt::format("\n<details{}><summary>{}</summary>\n\n{}\n</details>\n",
                    candidate.report.verdict == Verdict::match ? "" : " open",
                    escape_markup(candidate.name), fenced(to_text(candidate.report)));
    if (text.size() + details.size() > kLongestComment)
      return text + "\nThe other reports have the remaining candidates.\n";
    text += details;
  }
  return text;
}

}  // namespace ttrace
