#pragma once

#include <string>

#include "ttrace/gate_report.h"
#include "ttrace/inventory.h"
#include "ttrace/report.h"
#include "ttrace/verify.h"

/// Names and log lines may hold any bytes. In every format they stay text.
namespace ttrace {

/// For a terminal or a log: the verdict and the cause first.
[[nodiscard]] std::string to_text(const Report& report);
/// What needs reading about each candidate, and then one table.
[[nodiscard]] std::string to_text(const GateReport& gate);
[[nodiscard]] std::string to_text(const Problem& problem);
/// Not escaped, and without a last line end.
[[nodiscard]] std::string to_text(const Evidence& evidence);
[[nodiscard]] std::string to_text(const Verification& verification);

/// The verdict as a word. That of an audit is "clean" or "faulty", since it compares nothing.
[[nodiscard]] std::string outcome_of(const Report& report);

/// The verdict's gist in one line, such as a finding's module and cause. Not escaped.
[[nodiscard]] std::string brief(const Report& report);

/// Why the verdict is `incomparable`, in words.
[[nodiscard]] std::optional<Problem> problem_of(const Report& report);

/// The keys are public; docs/report.schema.json has them.
[[nodiscard]] std::string to_json(const Report& report);
[[nodiscard]] std::string to_json(const GateReport& gate);

/// One test case for each candidate.
[[nodiscard]] std::string to_junit(const Report& report);
[[nodiscard]] std::string to_junit(const GateReport& gate);

/// GitHub's flavour, short enough for a comment on a pull request.
[[nodiscard]] std::string to_markdown(const Report& report);
[[nodiscard]] std::string to_markdown(const GateReport& gate);

/// One page that loads nothing else.
[[nodiscard]] std::string to_html(const Report& report);
[[nodiscard]] std::string to_html(const GateReport& gate);

/// A summary, and with `with_items` a line for each tensor, or its statistics if it has them.
[[nodiscard]] std::string to_text(const Inventory& inventory, bool with_items);

/// One line of valid UTF-8 that a terminal shows as it is. Other bytes become escapes, as "\x1b".
[[nodiscard]] std::string printable(std::string_view text);

}  // namespace ttrace
