// The stages that make two runs comparable: equal weights, no dropout and masked padding.
#include <fmt/format.h>

#include <algorithm>

#include "report_queries.h"
#include "staged_check.h"

namespace ttrace {
namespace {

const Finding* unmasked_padding(const Report& report) {
  for (const auto* findings : {&report.findings, &report.waived, &report.foreseen}) {
    const auto found = std::ranges::find(*findings, Cause::unmasked_padding, &Finding::cause);
    if (found != findings->end()) return &*found;
  }
  return nullptr;
}

/// The rows of a padded parameter, in the reference or in the candidate.
std::int64_t padded_rows(const Finding& padding, bool of_reference) {
  return std::get<Shape>(padding.evidence.front().fields.at(of_reference ? 0 : 1).value).front();
}

/// The mask for one of the runs, if that is the one that is padded further.
std::optional<Padding> mask_for(const std::optional<Finding>& padding, bool of_reference) {
  if (!padding) return std::nullopt;
  const Padding mask{padded_rows(*padding, of_reference), padded_rows(*padding, !of_reference)};
  return mask.size > mask.kept ? std::optional(mask) : std::nullopt;
}

}  // namespace

/// Returns false if the report so far is final.
bool StagedCheck::make_comparable() {
  while (true) {
    const Alterations alterations = needed_alterations();
    if (!alterations.any()) return !is_certain(report_);
    try {
      alter_runs(alterations);
    } catch (const Error& error) {
      if (!alterations.loads_weights) throw;
      notes_.push_back(Evidence{"loading-failed", {{"why", error.what()}}});
      return false;
    }
  }
}

StagedCheck::Alterations StagedCheck::needed_alterations() {
  Alterations needed{.loads_weights = report_.remedy == Remedy::load_weights &&
                                      report_.findings.empty() && !candidate_.weights_from};
  if (is_certain(report_)) return {};
  // If only one run has dropout, that is a real difference, so it stays on.
  const bool may_differ = needed.loads_weights ? !drew_same_masks(report_)
                                               : report_.verdict != Verdict::match &&
                                                     (report_.verdict != Verdict::incomparable ||
                                                      report_.remedy != Remedy::none);
  needed.turns_off_dropout = may_differ && !with_dropout_ &&
                             traits_of(reference_->folder).has_dropout &&
                             traits_of(candidate_.folder).has_dropout;
  // Padding that enters the softmax changes the loss, and so would hide every other fault.
  const Finding* padding = tried_masking_ ? nullptr : unmasked_padding(report_);
  if (padding != nullptr && padded_rows(*padding, true) != padded_rows(*padding, false) &&
      (needed.any() || has_room(1, Evidence{"no-room-to-mask"}))) {
    needed.padding = *padding;
    needed.padding->waiver = request_.options.rules.waiver(*padding).value_or("");
  }
  return needed;
}

void StagedCheck::alter_reference(const Alterations& alterations) {
  const auto mask = mask_for(alterations.padding, true);
  const bool has_weights = references_.with_weights() != nullptr;
  const bool keeps_weights = alterations.loads_weights && !has_weights;
  std::vector<std::string> words;
  if (alterations.turns_off_dropout) words.emplace_back("no-dropout");
  if (mask) words.push_back(fmt::format("masked-{}", mask->kept));
  if (words.empty() && keeps_weights) words.emplace_back("weights");
  if (words.empty()) return;
  const auto alter = [&](Run& run) {
    run.without_dropout |= alterations.turns_off_dropout;
    if (mask) run.masked_padding = mask;
    run.keeps_weights = keeps_weights;
  };
  reference_ = &references_.altered(*reference_, fmt::format("{}", fmt::join(words, "-")), alter);
  ReferenceRuns::deactivate_calibration(*reference_);
  // An earlier candidate, or an earlier check, has had it recorded without them.
  if (keeps_weights && references_.with_weights() == nullptr)
    std::ignore = references_.altered(references_.plain(), "weights",
                                      [](Run& run) { run.keeps_weights = true; });
}

void StagedCheck::alter_runs(const Alterations& alterations) {
  const Report before = report_;
  const Recording* const reference = reference_;
  const Recording candidate = candidate_;
  alter_reference(alterations);

  const auto mask = mask_for(alterations.padding, false);
  std::vector<std::string> words;
  std::vector<std::string> reasons;
  const auto add = [&](bool applies, const char* word, const char* reason) {
    if (!applies) return;
    words.emplace_back(word);
    reasons.emplace_back(reason);
  };
  add(alterations.loads_weights, "loaded", "the starting weights differ");
  add(alterations.turns_off_dropout, "no-dropout", "dropout masks differ between layouts");
  add(mask.has_value(), "masked", "the vocabulary is padded further");
  if (!words.empty()) {
    start_follow_up(fmt::format("{}", fmt::join(words, "-")),
                    fmt::format("{}", fmt::join(reasons, "; ")));
    if (alterations.loads_weights) candidate_.weights_from = references_.with_weights()->folder;
    candidate_.run.without_dropout |= alterations.turns_off_dropout;
    if (mask) candidate_.run.masked_padding = mask;
    recorder_.record(candidate_);
  }
  compare_runs();

  tried_masking_ = tried_masking_ || alterations.padding;
  if (alterations.padding && unmasked_padding(report_) != nullptr) {
    // What is padded is no vocabulary, or its logits are out of reach.
    report_ = before;
    reference_ = reference;
    candidate_ = candidate;
    candidate_.overwrite = true;  // Its next recording may have the name of this one.
    return;
  }
  if (alterations.loads_weights) {
    // What was found of the candidate's own weights is not in the reports that follow.
    waived_ = before.waived;
    std::ranges::copy_if(before.notes, std::back_inserter(notes_),
                         [](const Evidence& note) { return note.kind == "weights-start-equal"; });
  }
  if (alterations.turns_off_dropout) {
    with_dropout_ = {reference->folder, candidate.folder, before};
    notes_.push_back(Evidence{"dropout-turned-off"});
  }
  if (alterations.padding) {
    padding_ = alterations.padding;
    const auto kept = std::min(padded_rows(*padding_, true), padded_rows(*padding_, false));
    notes_.push_back(Evidence{"padding-masked", {{"kept", kept}}});
  }
}

}  // namespace ttrace
