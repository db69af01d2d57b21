#include <fmt/format.h>

#include <sstream>

#include "phrases.h"
#include "table.h"
#include "ttrace/render.h"

namespace ttrace {
namespace {

std::string finding_text(const Finding& finding, std::string_view word) {
  std::string text = fmt::format("{}  {}\n", word, printable(headline(finding)));
  for (const auto& line : evidence_lines(finding)) text += "  " + printable(line) + "\n";
  const std::string why = printable(explanation_of(finding));
  return text + (word == "WAIVED"
                     ? fmt::format("reason: {}\n", why)
                     : fmt::format("cause: {}\nhelp: {}\n", why, next_step_of(finding)));
}

/// A note may quote a whole error.
std::string note_text(const std::string& note) {
  std::string text;
  std::istringstream lines(note);
  for (std::string line; std::getline(lines, line);)
    text += (text.empty() ? "note: " : "  ") + printable(line) + "\n";
  return text;
}

}  // namespace

std::string to_text(const Problem& problem) {
  std::string text = printable(problem.summary) + "\n";
  for (const auto& line : problem.evidence) text += "  " + printable(line) + "\n";
  return problem.help.empty() ? text : text + "help: " + printable(problem.help) + "\n";
}

std::string to_text(const Report& report) {
  std::string text;
  if (const auto problem = problem_of(report)) {
    text = "INCOMPARABLE  " + to_text(*problem);
  } else {
    if (report.verdict == Verdict::match)
      text = shouted(outcome_of(report)) + "  " + match_headline(report) + "\n";
    for (const Finding& finding : report.findings)
      text += finding_text(finding, text.empty() ? shouted(outcome_of(report)) : "\nALSO");
    for (const auto& line : coverage_lines(report)) text += printable(line) + "\n";
  }
  for (const Finding& finding : report.waived) text += finding_text(finding, "WAIVED");
  for (const auto& note : notes_of(report)) text += note_text(note);
  return text;
}

std::string to_text(const GateReport& gate) {
  if (gate.problem) return "INCOMPARABLE  " + to_text(*gate.problem);
  std::string text;
  std::vector<std::vector<std::string>> rows = {{"verdict", "candidate", "what was found"}};
  for (const auto& candidate : gate.candidates) {
    if (needs_reading(gate, candidate.report))
      text += fmt::format("== {}\n{}\n", printable(candidate.name), to_text(candidate.report));
    rows.push_back(
        {shouted(outcome_of(candidate.report)), candidate.name, brief(candidate.report)});
  }
  return text + as_columns(std::move(rows), "<<<") +
         fmt::format("\n{}. {}{}; traces and logs are in {}\n", brief(gate),
                     counted(gate.jobs, "job ran", "jobs ran"),
                     gate.reused_from.empty() ? "" : ", the reference was reused",
                     printable(gate.folder));
}

}  // namespace ttrace
