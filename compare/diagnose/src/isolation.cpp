#include <algorithm>

#include "causes/causes.h"
#include "culprit.h"

namespace ttrace {

/// Each tensor of an isolated run is one module's work on the reference's values, so each wrong one
/// is a root cause. One that was not substituted spoils the rest of the call around it.
Diagnosis diagnose_isolated(const CheckInput& in, std::span<const TensorResult* const> differing) {
  Diagnosis diagnosis;
  std::set<int> spoiled;
  const auto is_spoiled = [&](int call) {
    for (; call >= 0; call = in.reference.call(call).parent) {
      if (spoiled.contains(call)) return true;
    }
    return spoiled.contains(-1);
  };
  std::set<std::string> blamed;
  for (const TensorResult* result : differing) {
    const bool failed = result->status == Status::failed;
    const Tensor& arrived = (failed ? arrival_of(in, *result) : *result).tensor();
    const int parent = in.reference.call(arrived.call).parent;
    if (!is_spoiled(in.reference.producer_of(arrived))) {
      std::optional<Finding> finding;
      if (result->status == Status::missing) finding = skipped_call(in, *result);
      if (failed) {
        finding = blame_call(in, *result);
        for (const TensorResult* partial : unreduced_before(in, *result))
          spoiled.insert(partial->tensor().call);
        // Its layout is a guess, so its substitute may be as wrong as it is.
        if (result->statistics().angle > 0.3 &&
            !in.results.layouts.is_familiar(result->layout().candidate))
          spoiled.insert(parent);
      }
      if (finding && blamed.insert(finding->module).second) diagnosis.findings.push_back(*finding);
    }
    if (result->comparison && !result->was_substituted()) {
      spoiled.insert(parent);
      diagnosis.leaked |= result->can_be_substituted();
    }
  }
  diagnosis.is_last = !diagnosis.findings.empty() || !spoiled.empty();
  if (!diagnosis.is_last) return diagnosis;

  for (Finding& finding : run_checks(in, Turn::recomputation).findings) {
    if (!blamed.contains(finding.module)) diagnosis.findings.push_back(std::move(finding));
  }
  const auto is_sound = [&](const std::string& module) {
    const CallNode* call = in.reference.find_call(module, 0);
    return call != nullptr && !blamed.contains(module) &&
           !is_spoiled(call->tensors.empty() ? call->parent : call->tensors.front()->call);
  };
  // A blamed module may use another's parameter, as with a tied embedding or a bias that is passed
  // on, and clipping passes a fault on to every gradient. So only a cause of its own counts.
  for (Finding& finding : explain_gradients(in, is_sound)) {
    if (finding.cause == Cause::missing_reduction || finding.cause == Cause::extra_reduction ||
        finding.cause == Cause::zeros)
      diagnosis.findings.push_back(std::move(finding));
  }
  return diagnosis;
}

}  // namespace ttrace
