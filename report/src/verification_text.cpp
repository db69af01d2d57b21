#include <fmt/format.h>

#include "phrases.h"
#include "ttrace/render.h"

namespace ttrace {

std::string to_text(const Verification& verification) {
  const bool whole = verification.problems.empty();
  std::string text =
      whole ? fmt::format("WHOLE  step {} on {}: {}, {:.1f} MB, {}\n",
                          fmt::join(verification.steps, ", "),
                          counted(verification.ranks, "rank", "ranks"),
                          counted(verification.files, "file", "files"),
                          static_cast<double>(verification.bytes) / 1e6,
                          verification.calibrated ? "calibrated" : "not calibrated")
            : fmt::format("NOT WHOLE  {}\n",
                          counted(std::ssize(verification.problems), "problem", "problems"));
  for (const Problem& problem : verification.problems) text += "\n" + to_text(problem);
  if (!whole && !verification.steps.empty())
    text += fmt::format("\nThe files of step {} are whole.\n", fmt::join(verification.steps, ", "));
  for (const std::string& note : verification.notes) text += "note: " + note + "\n";
  return text;
}

}  // namespace ttrace
