#include "suspects.h"

#include <algorithm>

namespace ttrace {
namespace {

bool takes_from(const Conversion& conversion, const std::string& name) {
  return std::ranges::any_of(
      conversion.parts, [&](const Conversion::Part& part) { return is_within(part.name, name); });
}

void add_conversion(const Translation& translation, Finding& finding) {
  const auto expected = std::ranges::find_if(translation.conversions, [&](const Conversion& some) {
    return takes_from(some, finding.subject);
  });
  if (expected == translation.conversions.end()) return;
  const auto own = translation.deviations.find(expected->name);
  if (own == translation.deviations.end()) {
    finding.evidence.push_back(
        Evidence{"made-of", {{"name", expected->name}, {"parts", to_string(*expected)}}});
    return;
  }
  finding.cause = Cause::permuted;
  finding.factor.reset();
  finding.evidence = {Evidence{"converted-otherwise",
                               {{"name", expected->name},
                                {"found", to_string(own->second)},
                                {"expected", to_string(*expected)}}}};
}

/// A conversion that is wrong in every layer looks like the port's own layout.
void add_mapping(const Translation& translation, Finding& finding) {
  constexpr std::size_t kMaxSuspects = 4;
  std::vector<const Conversion*> inside;
  for (const Conversion& conversion : translation.conversions) {
    if (!finding.module.empty() && takes_from(conversion, finding.module))
      inside.push_back(&conversion);
  }
  if (inside.empty() || inside.size() > 2 * kMaxSuspects) return;
  std::ranges::stable_partition(inside, [](const Conversion* some) { return !some->is_rename(); });
  finding.evidence.push_back(Evidence{"suspect-mapping"});
  for (const Conversion* suspect : std::span(inside).first(std::min(inside.size(), kMaxSuspects)))
    finding.evidence.push_back(
        Evidence{"made-of", {{"name", suspect->name}, {"parts", to_string(*suspect)}}});
}

}  // namespace

void add_suspects(const CheckInput& in, Finding& finding) {
  if (!finding.tensor || !finding.excess) return;
  if (finding.tensor->role == Role::weight) add_conversion(in.runs.translation, finding);
  if (finding.phase == Phase::forward) add_mapping(in.runs.translation, finding);
  for (const std::string& region : in.candidate.info().compiled) {
    if (finding.phase >= Phase::forward && finding.phase <= Phase::gradients &&
        is_within(finding.module, in.runs.rules.rename(region)))
      finding.evidence.push_back(Evidence{"in-compiled-code", {{"module", region}}});
  }
}

}  // namespace ttrace
