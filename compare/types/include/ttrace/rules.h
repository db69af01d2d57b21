#pragma once

#include <set>

#include "ttrace/conversion.h"
#include "ttrace/layout.h"
#include "ttrace/plan.h"
#include "ttrace/report.h"

namespace ttrace {

/// What a user says about a comparison that ttrace cannot infer. docs/reference/rules.md has the
/// format. Lookups remember which rules they used, so this is for one thread.
class Rules {
 public:
  Rules() = default;

  /// The reference's name for a module or parameter of the candidate.
  [[nodiscard]] std::string rename(const std::string& name) const;
  [[nodiscard]] std::vector<Rename> renames() const;
  /// The `weights` rules that apply to these names of the reference's, with their stars filled in.
  [[nodiscard]] std::vector<Conversion> conversions(const std::vector<std::string>& names) const;
  [[nodiscard]] std::optional<Split> layout(const TensorId& id) const;
  [[nodiscard]] bool ignores(const TensorId& id) const;
  [[nodiscard]] bool has_waivers() const { return !waivers_.empty(); }
  /// The user's reason, if the finding is waived.
  [[nodiscard]] std::optional<std::string> waiver(const Finding& finding) const;

  /// A note for each rule that no lookup has used.
  [[nodiscard]] std::vector<Evidence> unused() const;

 private:
  struct Waiver {
    std::string module;
    std::optional<Phase> phase;
    std::optional<Cause> cause;
    std::string reason;
  };

  template <typename Value>
  struct Rule {
    Value value;
    Evidence if_unused;
    mutable bool used = false;
  };

  friend class RulesParser;

  std::vector<Rule<Rename>> renames_;
  std::vector<Rule<std::pair<std::string, Split>>> layouts_;
  std::vector<Rule<Conversion>> conversions_;
  std::vector<Rule<std::string>> ignored_;
  std::vector<Rule<Waiver>> waivers_;
};

/// Whether a pattern names a tensor: by its full name, or by its module, its parameter or an
/// ancestor of those.
[[nodiscard]] bool selects(const std::string& pattern, const TensorId& id);

}  // namespace ttrace
