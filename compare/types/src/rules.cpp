#include "ttrace/rules.h"

namespace ttrace {
namespace {

/// The first rule that applies, now marked as used.
template <typename Rules, typename Applies>
const auto* first_of(const Rules& rules, Applies applies) {
  for (const auto& rule : rules) {
    if (!applies(rule.value)) continue;
    rule.used = true;
    return &rule.value;
  }
  return static_cast<decltype(&rules.front().value)>(nullptr);
}

/// Rules files exist that waive these as `unexplained`, which the first release called them.
bool covers_cause(Cause waived, Cause found) {
  constexpr std::array kOnceUnexplained = {
      Cause::offset,    Cause::hyperparameter, Cause::update_rule, Cause::initialization,
      Cause::structure, Cause::samples,        Cause::dropout,     Cause::routing};
  return waived == found ||
         (waived == Cause::unexplained && std::ranges::count(kOnceUnexplained, found) > 0);
}

}  // namespace

bool selects(const std::string& pattern, const TensorId& id) {
  const std::string name = to_string(id);
  const bool activation = is_activation(id.role);
  return matches(pattern, name) || matches(pattern, name.substr(0, name.rfind('('))) ||
         covers(pattern, activation ? id.module : join_name(id.module, id.path));
}

std::string Rules::rename(const std::string& name) const {
  const auto* rule =
      first_of(renames_, [&](const Rename& r) { return renamed(r, name).has_value(); });
  return rule != nullptr ? renamed(*rule, name).value_or(name) : name;
}

std::vector<Rename> Rules::renames() const {
  std::vector<Rename> renames;
  renames.reserve(renames_.size());
  for (const auto& rule : renames_) renames.push_back(rule.value);
  return renames;
}

std::vector<Conversion> Rules::conversions(const std::vector<std::string>& names) const {
  std::vector<Conversion> found;
  std::set<std::string> made;
  for (const auto& rule : conversions_) {
    const std::string& pattern = rule.value.parts.front().name;
    for (const std::string& name : names) {
      if (!matches(pattern, name)) continue;
      const auto fill = [&](std::string& text) {
        text = renamed({pattern, text}, name).value_or(text);
      };
      Conversion conversion = rule.value;
      fill(conversion.name);
      for (Conversion::Part& part : conversion.parts) fill(part.name);
      if (!made.insert(conversion.name).second) continue;
      found.push_back(std::move(conversion));
      rule.used = true;
    }
  }
  return found;
}

std::optional<Split> Rules::layout(const TensorId& id) const {
  const auto* rule = first_of(layouts_, [&](const auto& r) { return selects(r.first, id); });
  return rule != nullptr ? std::optional(rule->second) : std::nullopt;
}

bool Rules::ignores(const TensorId& id) const {
  return first_of(ignored_, [&](const auto& pattern) { return selects(pattern, id); }) != nullptr;
}

std::optional<std::string> Rules::waiver(const Finding& finding) const {
  const auto* rule = first_of(waivers_, [&](const Waiver& w) {
    return (matches(w.module, finding.module) || matches(w.module, finding.subject)) &&
           w.phase.value_or(finding.phase) == finding.phase &&
           covers_cause(w.cause.value_or(finding.cause), finding.cause);
  });
  return rule != nullptr ? std::optional(rule->reason) : std::nullopt;
}

std::vector<Evidence> Rules::unused() const {
  std::vector<Evidence> notes;
  const auto collect = [&](const auto& rules) {
    for (const auto& rule : rules) {
      if (!rule.used) notes.push_back(rule.if_unused);
    }
  };
  collect(renames_);
  collect(conversions_);
  collect(layouts_);
  collect(ignored_);
  collect(waivers_);
  return notes;
}

}  // namespace ttrace
