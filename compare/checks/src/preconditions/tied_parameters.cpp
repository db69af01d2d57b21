#include <algorithm>

#include "checks/check.h"

namespace ttrace {
namespace {

std::string stored_name(const Shard& shard) { return parameter_name(shard.record->id); }

/// Two records of one rank that the reference's names have made into one tensor.
std::optional<std::pair<Shard, Shard>> copies_on_one_rank(const Tensor& tensor) {
  const auto& shards = tensor.shards;
  const auto first = std::ranges::adjacent_find(shards, {}, &Shard::rank);
  return first == shards.end() ? std::nullopt : std::optional(std::pair(*first, *(first + 1)));
}

/// Two pipeline stages on one rank keep their copies equal by giving both the same gradient.
bool are_kept_equal(const CheckInput& in, const Tensor& weight) {
  const Tensor* gradient = in.candidate.find(weight.id, Role::gradient);
  if (gradient == nullptr) return in.candidate.stages() > 1;
  const auto copies = copies_on_one_rank(*gradient);
  return copies && copies->first.record->checksum == copies->second.record->checksum;
}

Finding tie_finding(const CheckInput& in, const std::string& name, const std::string& other,
                    Cause cause) {
  const auto dot = name.rfind('.');
  const TensorId id{in.reference.step(), dot == std::string::npos ? "" : name.substr(0, dot), 0,
                    Role::weight, name.substr(dot + 1)};
  Finding finding = finding_on(id, Phase::setup, in.candidate.ranks());
  finding.cause = cause;
  finding.evidence = {
      Evidence{"other-tie", {{"name", name}, {"other", other}, {"tied", cause == Cause::tied}}}};
  return finding;
}

}  // namespace

/// Parameters that are tied in one run must be tied in the other.
CheckResult check_tied_parameters(const CheckInput& in, Turn turn) {
  if (turn != Turn::tied_parameters) return {};
  const Rules& rules = in.runs.rules;
  std::vector<Finding> findings;
  std::set<std::string> weights;
  for (const TensorResult& result : in.results.all) {
    if (result.id().role != Role::weight || rules.ignores(result.id())) continue;
    const std::string name = *weights.insert(parameter_name(result.id())).first;
    const Tensor* theirs = result.pair.candidate;
    const auto copies = theirs != nullptr ? copies_on_one_rank(*theirs) : std::nullopt;
    if (!copies || are_kept_equal(in, *theirs)) continue;
    const std::string first = rules.rename(stored_name(copies->first));
    const std::string copy = first != name ? first : rules.rename(stored_name(copies->second));
    if (in.reference.info().aliases.contains(copy))
      findings.push_back(tie_finding(in, copy, name, Cause::untied));
  }
  for (const auto& [alias, name] : in.candidate.info().aliases) {
    const std::string first = rules.rename(name);
    const std::string second = rules.rename(alias);
    if (first != second && weights.contains(first) && weights.contains(second))
      findings.push_back(tie_finding(in, second, first, Cause::tied));
  }
  return {std::move(findings)};
}

}  // namespace ttrace
