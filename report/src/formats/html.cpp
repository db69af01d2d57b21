#include <fmt/format.h>

#include <cmath>
#include <map>
#include <nlohmann/json.hpp>

#include "escape.h"
#include "phrases.h"
#include "ttrace/render.h"

namespace ttrace {
namespace {

/// What the page's scripts read. It is private to them, and keeps 50,000 tensors to a few MB.
using PageData = nlohmann::ordered_json;

constexpr std::string_view kPage =
#include "page.inc"
    ;

/// Three digits. The page reads "Infinity" and "NaN" back as numbers.
PageData rounded(double value) {
  if (!std::isfinite(value)) return std::isnan(value) ? "NaN" : "Infinity";
  return std::strtod(fmt::format("{:.3g}", value).c_str(), nullptr);
}

PageData printable_lines(const std::vector<std::string>& lines) {
  PageData all = PageData::array();
  for (const auto& line : lines) all.push_back(printable(line));
  return all;
}

PageData heat_map_data(const HeatMap& map) {
  PageData errors = PageData::array();
  PageData holders = PageData::array();
  for (const auto& cell : map.cells) {
    errors.push_back(rounded(cell.error));
    holders.push_back(cell.shard);
  }
  return {{"shape", map.shape},
          {"rows", map.rows},
          {"columns", map.columns},
          {"rowEdges", map.row_edges},
          {"columnEdges", map.column_edges},
          {"shards", map.shards},
          {"errors", std::move(errors)},
          {"holders", std::move(holders)}};
}

PageData finding_data(const Finding& finding, bool waived) {
  return {{"headline", printable(headline(finding))},
          {"cause", to_string(finding.cause)},
          {"explanation", printable(explanation_of(finding))},
          {"help", next_step_of(finding)},
          {"lines", printable_lines(evidence_lines(finding))},
          {"module", printable(finding.module)},
          {"tensor", printable(finding.tensor ? to_string(*finding.tensor) : "")},
          {"step", finding.step},
          {"statistic", finding.excess ? to_string(finding.excess->statistic) : ""},
          {"waived", waived},
          {"heatMap", finding.heat_map ? heat_map_data(*finding.heat_map) : PageData()}};
}

/// Rows hold indices into one list of the strings, which repeat a lot.
void add_tensor_rows(const Report& report, PageData& data) {
  std::map<std::string, std::size_t> indices;
  PageData strings = PageData::array();
  const auto index = [&](std::string_view text) {
    const auto [entry, added] = indices.emplace(text, strings.size());
    if (added) strings.push_back(printable(text));
    return entry->second;
  };
  const auto id_row = [&](const TensorId& id) {
    const std::string name = to_string(id);
    const std::size_t shared = name.starts_with(id.module) ? id.module.size() : 0;
    return PageData::array({id.step, index(id.module), index(name.substr(shared))});
  };
  PageData compared = PageData::array();
  for (const ComparedTensor& tensor : report.compared) {
    const Statistics& s = tensor.statistics;
    PageData row = id_row(tensor.id);
    row.insert(row.end(),
               {index(to_string(tensor.phase)), index(tensor.layout), tensor.matches ? 1 : 0});
    for (const double value :
         {s.non_finite > 0 ? INFINITY : s.error, std::abs(s.gain), s.row, tensor.tolerance.error,
          tensor.tolerance.gain, tensor.tolerance.row}) {
      row.push_back(rounded(value));
    }
    compared.push_back(std::move(row));
  }
  PageData skipped = PageData::array();
  for (const Skip& skip : report.skipped) {
    skipped.push_back(id_row(skip.id));
    skipped.back().push_back(index(to_text(skip.reason)));
  }
  data["strings"] = std::move(strings);
  data["compared"] = std::move(compared);
  data["skipped"] = std::move(skipped);
}

PageData digits_data(const Audit& audit) {
  PageData ops = PageData::array();
  for (const auto& [lost, depth] : audit.lost_digits) {
    ops.push_back({{"op", printable(lost.op)},
                   {"module", printable(lost.module)},
                   {"line", printable(lost.line)},
                   {"dtype", to_string(lost.dtype)},
                   {"error", rounded(lost.error)},
                   {"depth", depth}});
  }
  return {{"ops", std::move(ops)}, {"depth", audit.depth}};
}

PageData candidate_data(const GateReport::Candidate& candidate) {
  const Report& report = candidate.report;
  const auto problem = problem_of(report);
  PageData findings = PageData::array();
  for (const Finding& finding : report.findings) findings.push_back(finding_data(finding, false));
  for (const Finding& finding : report.waived) findings.push_back(finding_data(finding, true));
  PageData data = {{"name", printable(candidate.name)},
                   {"command", candidate.command},
                   {"verdict", to_string(report.verdict)},
                   {"outcome", outcome_of(report)},
                   {"digits", digits_data(report.audit.value_or(Audit()))},
                   {"brief", printable(brief(report))},
                   {"headline", printable(problem ? problem->summary : match_headline(report))},
                   {"evidence", printable_lines(problem.value_or(Problem()).evidence)},
                   {"help", printable(problem.value_or(Problem()).help)},
                   {"coverage", printable_lines(coverage_lines(report))},
                   {"notes", notes_of(report)},
                   {"isolated", report.isolated},
                   {"findings", std::move(findings)}};
  add_tensor_rows(report, data);
  return data;
}

/// `summary` is empty for a single comparison. `text` is for a reader without scripts.
std::string page_of(const GateReport& gate, const std::string& summary, const std::string& text) {
  PageData data = {{"summary", summary}, {"candidates", PageData::array()}};
  for (const auto& candidate : gate.candidates)
    data["candidates"].push_back(candidate_data(candidate));
  // Without a "<", nothing in the data can end the element that holds it.
  std::string json;
  for (const char letter : data.dump(-1, ' ', false, PageData::error_handler_t::replace))
    json += letter == '<' ? "\\u003c" : std::string(1, letter);

  // One pass, so that no value is searched for a later mark.
  std::string page;
  std::string_view rest = kPage;
  const auto fill = [&](std::string_view mark, const std::string& value) {
    const auto at = rest.find(mark);
    page.append(rest.substr(0, at)).append(value);
    rest.remove_prefix(at + mark.size());
  };
  fill("{{title}}", shouted(summary.empty() ? outcome_of(gate.candidates.front().report)
                                            : std::string(to_string(gate.verdict()))));
  fill("{{text}}", escape_markup_lines(text));
  fill("{{data}}", json);
  return page.append(rest);
}

}  // namespace

std::string to_html(const Report& report) { return page_of(gate_of(report), "", to_text(report)); }

std::string to_html(const GateReport& gate) {
  if (gate.problem) return to_html(Report{.problem = gate.problem});
  return page_of(gate, brief(gate), to_text(gate));
}

}  // namespace ttrace
