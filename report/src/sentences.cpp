#include "sentences.h"

#include <algorithm>

namespace ttrace {
namespace {

constexpr std::string_view kStaleAdvice =
    "a buffer is reused, or a value is taken from the wrong microbatch, step or layer";
constexpr std::string_view kAllReduceAdvice =
    "an all-reduce over [the {axis}-parallel group|these ranks] is missing";

// No text is split over lines, so that it can be searched for.
// clang-format off
constexpr Sentence kSentences[] = {
    // Findings of the checks.
    {"samples-differ", "[{lost} of the reference's {total} samples never reached the candidate]\n[{repeated} of the candidate's samples repeat others]\n[{foreign} of the candidate's samples are not in the reference]",
     "[{foreign:.0}the two runs' global batches overlap but are not the same|samples are dropped or dealt out twice, as when data-parallel ranks read the same data]"},
    {"other-shape", "{reason}", "the two models differ in shape, or a shard is missing"},
    {"dropped-weight", "the reference has it, and no rank of the candidate does",
     "it was dropped from the model; if it only has another name, rename it in a rules file"},
    {"extra-weight", "the candidate has it, and the reference does not",
     "the two models differ in structure; if it only has another name, rename it in a rules file"},
    {"no-gradient", "the candidate has no gradient for it", "it is frozen, or cut off from the loss"},
    {"no-update", "the candidate has no update for it", "no optimizer stepped it"},
    {"extra-training", "only the candidate has a {role} for it", "the reference does not train it"},
    {"idle-replicas", "there is no [{gradient}gradient|update] for it on {ranks}, as there is on rank {other}",
     "on some ranks [{gradient}it is frozen, cut off from the loss, or not reduced|no optimizer stepped it, so its replicas drift apart]"},
    {"unmasked-padding", "it is {reference} in the reference and {candidate} in the candidate, and the extra rows get a gradient",
     "padding enters the computation unmasked; pad both runs alike[ with {flag}], or waive this finding"},
    {"coarse-reduction", "[{all}every|the] gradient is stored as {stored}, but unlike the reference's it has only the digits of {digits}",
     "gradients are summed in a lower precision than they are stored in"},
    {"stale-weight", "in step {step}, {ranks} used other values than the optimizer had left",
     "the update did not reach the model: a copy or all-gather is missing or late"},
    {"recompute-differs", "recomputed for microbatch {microbatch}, {tensor} is not what the forward pass made",
     "the recomputation sees other inputs, weights or random numbers than the forward pass"},
    {"scales-differ", "{ranks} should share [{buffer}this scale|the FP8 scale of {tensor}] exactly, but differ",
     "the maximum that sets the scale is not reduced over all ranks that share it"},
    {"rounded-scales", "unlike the reference's, all {count} scales of this name have only the digits of a 16-bit format",
     "the scale is computed or cached in a lower precision than it is stored in"},
    {"masks-differ", "{ranks} hold the same input to its dropout, but their masks differ in {differing} of {total} places",
     "the random generators of replicas are out of step"},
    {"shared-mask", "{ranks} hold different parts of the input to its dropout, and drop the same {dropped} places",
     "shards draw from one random stream, where each needs its own"},
    {"dropout-rate", "its dropout drops {candidate:.1f}% of the elements, and the reference's {reference:.1f}%", "the two runs' dropout rates differ"},

    // Causes of a tensor's difference.
    {"non-finite", "{tensor} has {count} NaN or infinite values in one run only", "this is the first place where one run overflows or is undefined"},
    {"zeros", "{tensor} is all zeros on {ranks}", "[{update}the optimizer skipped this parameter|it was never computed, or was cleared too early]"},
    {"zero-microbatch", "{tensor} is all zeros in microbatch {microbatch}", "it is read from a buffer or cache that was never filled"},
    {"low-precision", "{tensor} is stored as {stored}, but has only the digits of {digits}", "it is computed or reduced in a lower precision than its result"},
    {"missing-reduction", "{ranks} should hold the same values of {tensor}, but differ, and {how}", kAllReduceAdvice},
    {"plain-sum", "their [{mean}mean|sum] matches the reference"},
    {"weighted-sum", "match the reference when added up with weights {weights}"},
    {"partial-sum-used", "{partial} is a partial sum: it matches the reference only when added up over {ranks}\nit is used without that sum, and so {tensor} differs", kAllReduceAdvice},
    {"scale", "{tensor} is {factor:#.4g} times the reference[, which is {sizes}]", "a scale factor is wrong, missing or applied twice"},
    {"extra-reduction", "{scale}", "it is summed over [the {axis}-parallel group|these ranks] once too often, or summed where it should be averaged"},
    {"common-factor", "[{all}all|{alike} of] {total} gradients are {factor:#.4g} times the reference[, which is {sizes}]",
     "the loss or the gradients are scaled or averaged wrongly"},
    {"axis-size", "[{inverse}one over ]the {axis}-parallel size"},
    {"rank-count", "[{inverse}one over ]the number of ranks"},
    {"microbatch-count", "[{inverse}one over ]the number of microbatches"},
    {"scaled-norm", "the gradient norm is {factor:#.4g} times the reference, although the gradients match",
     "the norm counts shards or replicas wrongly, or is taken of partial sums"},
    {"scale-by-microbatch", "in each microbatch, {tensor} is the reference times a factor of its own, from {least:#.3g} to {most:#.3g}",
     "microbatches or ranks are weighted wrongly, as in a mean of means over unequal counts"},
    {"permuted-weight", "the weight has exactly the reference's norm, but its elements lie elsewhere", "the weight was cut, ordered or transposed wrongly"},
    {"permuted-shards", "{tensor} matches if the shards of {ranks} change places", "shards are held by the wrong ranks"},
    {"stale-microbatch", "{tensor} holds what belongs to the reference's microbatch {microbatch}", kStaleAdvice},
    {"stale-step", "{tensor} is what it was in the step before", kStaleAdvice},
    {"stale-layer", "{tensor} holds {other} instead", kStaleAdvice},
    {"repeated-shard", "{ranks} should hold different parts of {tensor}, but hold the same values",
     "every rank takes the same part, as when the rank's offset is missing"},
    {"replicas-disagree", "replicas of {tensor} differ from each other; [{all}none equals|{ranks} left] the reference",
     "ranks that should compute or hold the same values do not"},
    {"some-ranks", "{tensor} differs on {ranks} only", "only some ranks go wrong"},
    {"some-rows", "{tensor} differs in {differing} of its {rows} rows; {worst}", "only certain tokens or rows go wrong, as with a wrong mask, offset or boundary"},
    {"unexplained", "{tensor} differs throughout; {worst}", "no missing reduction, scale factor or shuffle of shards explains the difference"},
    {"worst-row", "the worst is at {index}[{batched} of the reference's microbatch {microbatch}]"},
    {"other-topk", "{differing} of {rows} rows choose other entries, although the scores match and do not tie", "the top-k picks by another rule, or along another dim"},
    {"skipped-call", "the reference calls it, and no rank of the candidate does", "it is skipped, as when a pipeline's stages do not add up to the model"},
    {"own-code", "all before it matches, so the fault is in [{module}|the model]'s own code"},
    {"around-the-model", "all before it matches, so the fault is in the code around the model, such as the loss"},
    {"likewise", "likewise {names}[ and {more} more]"},
    {"same-line", "the same line goes wrong in {subject}"},

    // Why two runs cannot be compared. The first line is the summary.
    {"unrelated-data", "the two runs got unrelated data in step {step}\nnone of the reference's {reference_samples} samples is among the candidate's {candidate_samples}\nsamples are known by the model's first input: {reference_input} there, {candidate_input} here",
     "give both runs the same global batch: one seed for the data, whatever the rank"},
    {"input", "'{name}' of {shape}"},
    {"no-input", "no tensor"},
    {"unrelated-weights", "the two runs start from unrelated weights\n{unrelated} of {total} weight matrices have nothing in common with the reference's, {first} first\none seed gives different weights under different shardings",
     "load one checkpoint in both, or record the candidate with --weights-from REFERENCE"},
    {"other-random-draws", "the two runs drew different dropout masks or other random numbers\nthey agree up to the draw in [{module}|the model], in step {step}\none seed gives different draws under different shardings",
     "record both with dropout and other noise off[ ({flags})]; `ttrace check` turns off the dropout that it can find"},
    {"reference-overflows", "the reference's gradients are not finite in step {step}\n{tensor_id} holds NaN or infinity",
     "with FP16, lower the initial loss scale, or trace later steps with --steps"},
    {"reference-is-nan", "the reference's result is not finite in step {step}\n{tensor_id} holds nothing but NaN",
     "make the reference's step compute finite numbers, and record it again"},
    {"routing-ties", "the two runs routed tokens differently in step {step}, at scores that tie\nin [{module}|the model], {differing} of {rows} rows chose otherwise, although the scores match within round-off\nthat is harmless, but {count} tensors after it cannot be judged",
     "use `ttrace check`, or record the candidate with --routing-from REFERENCE"},
    {"candidate-lacks-step", "the candidate lacks step {step}\n{folder} holds step {steps}",
     "record both runs with the same --steps, or choose the steps to compare with --steps"},
    {"reference-ends-early", "the reference ends after step {step}, and the candidate goes on\nthere is no {file}", "see whether its job failed, or choose the steps with --steps"},
    {"steps-remain", "the job has not yet run step {next}\nthe check ends with step {last}\n[{begun}the steps so far match]", "run that many blocks, or choose fewer with steps="},
    {"job-goes-on", "the reference ends after step {last}, and the job goes on\n{folder} should hold step {next} too", "see whether its job failed, or choose the steps with steps="},
    {"not-compared", "{count} of the reference's tensors could not be compared\nthe first is {first_id} in step {step}: {reason}",
     "capture the same in both runs, or list what may be left out under `ignore` in a rules file"},
    {"nothing-matched", "no result of the step was found to match", "leave less out with the rules file"},

    // Why a tensor was not compared.
    {"ignored", "the rules file leaves it out"},
    {"no-partner", "the candidate has no such tensor"},
    {"no-such-step", "the candidate lacks this step"},
    {"not-captured", "it was not captured: {why}"},
    {"other-dtype", "it is {reference} in the reference and {candidate} in the candidate"},
    {"other-samples", "the two runs' samples differ"},
    {"no-layout", "no layout makes the candidate's shards of {candidate} into the reference's {reference}"},
    {"no-overlap", "none of its elements lines up"},
    {"cut-short", "the candidate lacks a part of it, which no gradient shows to be padding"},
    {"input-not-aligned", "its input could not be lined up"},
    {"other-mask", "the two runs drew different masks"},
    {"other-k", "the two runs choose different numbers of entries"},
    {"zero-update", "it is zero in both runs, as at a learning rate of 0, and so shows nothing"},
    {"update-of-noise", "it follows a gradient that is all round-off, and so shows nothing"},
    {"update-of-unchecked-gradient", "it follows a gradient that differs, and that was not compared"},
    {"after-tie", "it follows a tie in routing that went the other way"},
    {"after-waiver", "it differs downstream of a waived finding"},
    {"excused", "{reason}; {excuse}"},
    {"differs", "it differs"},
    {"boundary-matches", "the boundary of [{module}|the model] matches"},
    {"gradients-match", "the gradients match"},
    {"update-matches", "the update matches"},
    {"zero-in-reference", "it is zero in the reference"},

    // Notes.
    {"forward-only", "step {step} has no gradients, so only its forward pass was checked"},
    {"no-optimizer-step", "step {step} made no update, so its optimizer was not checked"},
    {"only-in-candidate", "only the candidate has {first_id}[ and {more} more in a step]; that was not compared"},
    {"padded", "the size of {first}[ and of {more} more] differs between the runs; that was taken for padding"},
    {"sharded-optimizer", "some ranks do not update all parameters that they hold; that was taken for a sharded optimizer, whose results only a later step shows to have reached them"},
    {"calibrated-for-other-dtype", "the reference was calibrated for {calibrated}, but these runs round to {used}: thresholds are a priori"},
    {"other-calibration", "the calibration is of other steps, or of a run without FP8: thresholds are a priori"},
    {"candidate-uses-fp8", "the candidate casts to FP8 and the reference does not; that was taken as intended, and widens the thresholds"},
    {"coarser-candidate", "the candidate rounds to {candidate} and the reference only to {reference}; that was taken as intended, and widens the thresholds"},
    {"reduces-in-16-bits", "the candidate's policy sums gradients in a 16-bit format; that was taken as intended"},
    {"outside-parameters", "the optimizer trains {count} tensor(s) that are no parameters of the model; those were not compared"},
    {"unused-pattern", "the {option} pattern '{pattern}' matched nothing"},
    {"unused-rule", "the rule on line {line} of {file} matched nothing"},
    {"weights-loaded", "the candidate loaded the reference's starting weights, so its initialization was not checked"},
    {"ties-may-hide-faults", "routing differed at ties, which may hide smaller and earlier faults"},
    {"ranks-share-masks", "data- or context-parallel ranks draw the same dropout masks; seed each rank apart if that is not intended"},
    {"candidate-goes-on", "the candidate's steps after step {step} were not compared: the reference has none"},
    {"traces-end-early", "the traces end after step {step}, before the last of the chosen steps"},
    {"no-mask-audited", "with dropout on, no mask could be audited"},
    {"dropout-turned-off", "the tensors were compared with dropout turned off in both runs"},
    {"loading-failed", "loading the reference's weights failed: {why}"},
    {"narrowing-failed", "narrowing it down failed: {why}"},
    {"not-in-isolation", "the fault did not show when each module ran on the reference's tensors"},
    {"no-room-to-calibrate", "max-jobs left no room for {runs} calibration runs, so smaller faults may have passed"},
    {"no-room-to-isolate", "max-jobs left no room to isolate the modules"},
    {"no-room-for-ops", "max-jobs left no room to look for the op"},
    {"later-step-failed", "a later step could not be compared: {why}"},
    {"fewer-steps", "steps {begin}:{end} were asked for, and it ends after step {last}"},
};
// clang-format on

}  // namespace

const Sentence* sentence_for(std::string_view kind) {
  const auto* found = std::ranges::find(kSentences, kind, &Sentence::kind);
  return found == std::end(kSentences) ? nullptr : found;
}

}  // namespace ttrace
