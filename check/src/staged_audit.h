#pragma once

#include "ttrace/gate_file.h"
#include "ttrace/recorder.h"

namespace ttrace {

/// Records a command into `folder` and audits it. In exact mode, it runs once more from nudged
/// weights, and after a finding once for each suspect weight. A failure gives `incomparable`.
[[nodiscard]] Report record_and_audit(const Gate& gate, const Gate::Candidate& request,
                                      const std::filesystem::path& folder, Recorder& recorder);

}  // namespace ttrace
