#pragma once

#include <string_view>

namespace ttrace {

/// The words for one kind of `Evidence`.
///
/// `{name}` stands for a field, with fmt's format specs. A tensor is put in words, and `{name_id}`
/// is its id. In `[a|b]` or `[a]`, `a` is used if its first field is true, not 0 and not empty.
/// Each line of `text` is a line of the report, unless it comes out empty.
struct Sentence {
  std::string_view kind;
  std::string_view text;
  /// For a finding, its cause. For a comparison that failed, the next step.
  std::string_view advice;
};

/// Null for an unknown kind.
[[nodiscard]] const Sentence* sentence_for(std::string_view kind);

}  // namespace ttrace
