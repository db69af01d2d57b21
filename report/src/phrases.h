#pragma once

#include "ttrace/gate_report.h"

/// The sentences that all formats share. None is escaped.
namespace ttrace {

[[nodiscard]] std::string with_commas(std::int64_t number);
[[nodiscard]] std::string counted(std::int64_t number, std::string_view one, std::string_view many);

/// "MATCH", "DIVERGED" or "INCOMPARABLE".
[[nodiscard]] std::string shouted(std::string_view outcome);

/// "step 0, forward: layers.1.mlp".
[[nodiscard]] std::string headline(const Finding& finding);
/// The words for its evidence, a line each.
[[nodiscard]] std::vector<std::string> evidence_of(const Finding& finding);
/// Its cause, or the user's reason if it is waived.
[[nodiscard]] std::string explanation_of(const Finding& finding);
/// What to try about it. Empty if it is waived.
[[nodiscard]] std::string next_step_of(const Finding& finding);
/// Each one once.
[[nodiscard]] std::vector<std::string> notes_of(const Report& report);
/// Its figures, its evidence and its op, a line each.
[[nodiscard]] std::vector<std::string> evidence_lines(const Finding& finding);

/// "412 tensors in 2 steps agree within round-off".
[[nodiscard]] std::string match_headline(const Report& report);
/// What was and was not checked, and how strictly.
[[nodiscard]] std::vector<std::string> coverage_lines(const Report& report);

/// "2 of 3 candidates match, 1 diverged".
[[nodiscard]] std::string brief(const GateReport& gate);

/// Whether a candidate's report says more than its line in the table and the gate's own problem.
[[nodiscard]] bool needs_reading(const GateReport& gate, const Report& report);

/// A gate of one, for the formats that treat both alike.
[[nodiscard]] GateReport gate_of(const Report& report);

/// These two stand for `match_headline` and `coverage_lines` in an audit.
[[nodiscard]] std::string audit_headline(const Audit& audit);
[[nodiscard]] std::vector<std::string> audit_lines(const Report& report);

}  // namespace ttrace
