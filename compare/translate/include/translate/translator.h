#pragma once

#include "measure/executor.h"
#include "pair/correspondence.h"
#include "translate/rows.h"

namespace ttrace {

/// Puts two implementations into the same terms, so that the later stages need not know of them:
/// a port into the reference's names and shapes, decoding into whole sequences, and a resumed run
/// into the reference's steps. What it rearranges, it holds in memory.
class Translator {
 public:
  /// Takes each step in turn. The first one decides how the weights are mapped. Throws `Error`
  /// for rules that do not fit.
  [[nodiscard]] Correspondence translate(Correspondence runs, Executor& executor);

 private:
  [[nodiscard]] Correspondence translate_port(Correspondence runs, Executor& executor);

  std::optional<Translation> port_;
  Shapes shapes_;
};

/// Lists once what all layers or experts have alike, with stars for their numbers.
[[nodiscard]] std::vector<Conversion> with_stars(std::vector<Conversion> conversions);

}  // namespace ttrace
