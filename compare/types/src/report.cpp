#include "ttrace/report.h"

#include <algorithm>
#include <array>

namespace ttrace {
namespace {

using Name = std::string_view;

constexpr std::array<Name, 3> kStatistics = {"error", "gain", "row"};
constexpr std::array<Name, 3> kVerdicts = {"match", "diverged", "incomparable"};
constexpr std::array<Name, 5> kPhases = {"setup", "forward", "backward", "gradients", "optimizer"};
constexpr std::array<Name, 15> kCauses = {
    "missing-reduction", "extra-reduction",   "scale",         "replicas-disagree",
    "permuted",          "localized",         "stale",         "zeros",
    "never-ran",         "recompute-differs", "low-precision", "non-finite",
    "unmasked-padding",  "shared-mask",       "unexplained"};

template <typename Enum, std::size_t N>
std::optional<Enum> parse(const std::array<Name, N>& names, Name name) {
  const auto* found = std::ranges::find(names, name);
  if (found == names.end()) return std::nullopt;
  return static_cast<Enum>(found - names.begin());
}

}  // namespace

Name to_string(Statistic statistic) { return kStatistics.at(static_cast<std::size_t>(statistic)); }
Name to_string(Verdict verdict) { return kVerdicts.at(static_cast<std::size_t>(verdict)); }
Name to_string(Phase phase) { return kPhases.at(static_cast<std::size_t>(phase)); }
Name to_string(Cause cause) { return kCauses.at(static_cast<std::size_t>(cause)); }
std::optional<Phase> parse_phase(Name name) { return parse<Phase>(kPhases, name); }
std::optional<Cause> parse_cause(Name name) { return parse<Cause>(kCauses, name); }
std::vector<std::string> phase_names() { return {kPhases.begin(), kPhases.end()}; }
std::vector<std::string> cause_names() { return {kCauses.begin(), kCauses.end()}; }

}  // namespace ttrace
