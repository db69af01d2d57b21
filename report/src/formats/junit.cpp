#include <fmt/format.h>

#include "escape.h"
#include "phrases.h"
#include "ttrace/render.h"

namespace ttrace {
namespace {

std::string test_case(const std::string& name, double seconds, const Report& report) {
  std::string body = escape_markup_lines(to_text(report));
  if (report.verdict == Verdict::match) {
    body = fmt::format("<system-out>{}</system-out>", body);
  } else if (report.findings.empty()) {
    body = fmt::format(R"(<error type="incomparable" message="{}">{}</error>)",
                       escape_markup(brief(report)), body);
  } else {
    const Finding& first = report.findings.front();
    body = fmt::format(R"(<failure type="{}" message="{}">{}</failure>)", to_string(first.cause),
                       escape_markup(headline(first) + ": " + explanation_of(first)), body);
  }
  return fmt::format(
      "    <testcase classname=\"ttrace\" name=\"{}\" time=\"{:.3f}\">\n      {}\n    "
      "</testcase>\n",
      escape_markup(name), seconds, body);
}

}  // namespace

std::string to_junit(const GateReport& gate) {
  std::string cases;
  int tests = 0;
  int failures = 0;
  int errors = 0;
  double total = 0;
  const auto add = [&](const std::string& name, double seconds, const Report& report) {
    cases += test_case(name, seconds, report);
    ++tests;
    failures += report.verdict == Verdict::diverged ? 1 : 0;
    errors += report.verdict == Verdict::incomparable ? 1 : 0;
    total += seconds;
  };
  if (gate.problem) add("ttrace check", 0, {.problem = gate.problem});
  for (const auto& candidate : gate.candidates)
    add(candidate.name, candidate.seconds, candidate.report);
  return fmt::format(
      "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites {0}>\n"
      "  <testsuite {0} skipped=\"0\">\n{1}  </testsuite>\n</testsuites>\n",
      fmt::format(R"(name="ttrace" tests="{}" failures="{}" errors="{}" time="{:.3f}")", tests,
                  failures, errors, total),
      cases);
}

std::string to_junit(const Report& report) { return to_junit(gate_of(report)); }

}  // namespace ttrace
