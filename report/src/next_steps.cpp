#include <array>

#include "phrases.h"

namespace ttrace {
namespace {

// In the order of `Cause`.
// clang-format off
constexpr std::array kNextSteps = {
    "look for the all-reduce that belongs here, and at the group that it runs on",
    "look for a second all-reduce here, or for a sum that should be a mean",
    "look for where this factor enters: the loss's averaging, accumulation, clipping or a constant",
    "look at these ranks' seeds, and for a broadcast or an update that only some of them get",
    "compare how this tensor is split or converted with how its pieces are used",
    "look at the masks, offsets and shard boundaries here; --html FILE draws where it differs",
    "look for what should renew it: a zero_grad, a copy, a wait or an all-gather",
    "look for where it is cleared, skipped or scaled down",
    "see that it is built, called and in the optimizer on every rank that should have it",
    "save the random state and the inputs before the first pass, and restore them for the second",
    "look for a cast or a reduction in a coarser dtype here",
    "look at the size of this module's inputs, and try it in FP32",
    "mask the padded logits, or pad both runs to one size",
    "draw this dropout from a generator that is seeded for each shard",
    "compare the biases, epsilons and offsets here with the reference's",
    "compare the two runs' parameter groups and schedules",
    "look at the optimizer's step for this parameter, and at what else changes it",
    "look at how this weight is initialized or loaded",
    "give each rank its own slice, or its own seed",
    "set the attribute by which the framework knows that the parameter is sharded",
    "tie the two after the last call that moves, wraps or materializes the model",
    "give the candidate two parameters, or tie them in the reference too",
    "compare the two runs' model configurations",
    "look at the rank, the size and the seed that the sampler is given",
    "compare the two runs' dropout settings, and where this module applies them",
    "compare the two routers' top-k calls",
    "save this state in the checkpoint, and load it before the first step",
    "test this backward pass alone with ttrace.assert_same, and look for hooks on its gradients",
    "compare the two runs' code here; --html FILE draws where the tensor differs"};
// clang-format on
static_assert(kNextSteps.size() == kCauseNames.size());

}  // namespace

std::string next_step_of(const Finding& finding) {
  if (!finding.waiver.empty()) return "";
  if (finding.cause == Cause::unexplained && finding.operation)
    return "compare that op and its arguments with the reference's; --html FILE draws where it "
           "differs";
  return kNextSteps.at(static_cast<std::size_t>(finding.cause));
}

}  // namespace ttrace
