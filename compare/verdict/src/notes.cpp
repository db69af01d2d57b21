#include <algorithm>
#include <unordered_set>

#include "measure/scan.h"
#include "verdict/verdict.h"

namespace ttrace {
namespace {

/// What the reference lacks has nothing to be compared with.
std::vector<const Tensor*> only_in_candidate(const CheckInput& in) {
  const std::unordered_set paired(in.runs.partners.begin(), in.runs.partners.end());
  std::unordered_set<const RecordView*> in_lists;
  for (const auto& [tensor, item] : in.runs.list_items) {
    for (const Shard& shard : item.tensor.shards) in_lists.insert(shard.record);
  }
  auto extras = in.candidate.tensors();
  std::erase_if(extras, [&](const Tensor* tensor) {
    return paired.contains(tensor) || in_lists.contains(tensor->shards.front().record) ||
           is_pseudo_module(tensor->id.module) || in.runs.rules.ignores(tensor->id);
  });
  return extras;
}

/// Whether ranks update whole parameters for one another, and the step does not hand them over.
bool leaves_replicas_behind(const RunGraph& run) {
  bool behind = false;
  for (const Tensor* update : run.tensors()) {
    if (update->id.role != Role::update) continue;
    if (std::ranges::any_of(update->shards, [](const Shard& shard) { return shard.record->flat; }))
      return false;
    const Tensor* weight = run.find(update->id, Role::weight);
    behind = behind || (weight != nullptr && !weight->ranks_without(*update).empty());
  }
  return behind;
}

std::optional<Evidence> coarser_candidate(const CheckInput& in) {
  const RunGraph& reference = in.reference;
  const RunGraph& candidate = in.candidate;
  const DType ours = reference.coarsest_dtype(true);
  const DType theirs = in.results.tolerances.allowances.candidate_dtype(true);
  const bool widens = !in.results.tolerances.allowances.on_twins();
  if (candidate.prevails_in_fp8() && !reference.uses_fp8())
    return Evidence{"candidate-uses-fp8", {{"widens", widens}}};
  if (epsilon(theirs) > epsilon(ours))
    return Evidence{"coarser-candidate",
                    {{"candidate", theirs}, {"reference", ours}, {"widens", widens}}};
  if (candidate.info().reduces_in_16_bits && !reference.info().reduces_in_16_bits)
    return Evidence{"reduces-in-16-bits"};
  return std::nullopt;
}

}  // namespace

std::vector<Evidence> notes_on_coverage(const CheckInput& in) {
  std::vector<Evidence> notes;
  const auto has = [&](Role role) {
    return std::ranges::any_of(in.results.all, [&](const TensorResult& result) {
      return result.id().role == role &&
             (result.comparison || !is_zero(in.executor, result.tensor().shards));
    });
  };
  if (!has(Role::gradient)) {
    notes.push_back(Evidence{"forward-only", {{"step", in.reference.step()}}});
  } else if (!has(Role::update)) {
    notes.push_back(Evidence{"no-optimizer-step", {{"step", in.reference.step()}}});
  }
  if (const auto extras = only_in_candidate(in); !extras.empty()) {
    notes.push_back(Evidence{"only-in-candidate",
                             {{"first", extras.front()->id}, {"more", extras.size() - 1}}});
  }
  if (const auto& padded = in.results.layouts.padded_parameters; !padded.empty())
    notes.push_back(Evidence{"padded", {{"first", *padded.begin()}, {"more", padded.size() - 1}}});
  if (in.is_first_step && in.is_last_step && leaves_replicas_behind(in.candidate))
    notes.push_back(Evidence{"sharded-optimizer"});
  return notes;
}

std::vector<Evidence> notes_on_settings(const CheckInput& in) {
  std::vector<Evidence> notes;
  const Tolerances& tolerances = in.results.tolerances;
  if (const auto& calibration = tolerances.model().plain; calibration && !tolerances.calibrated()) {
    notes.push_back(
        calibration->dtype() == tolerances.dtype()
            ? Evidence{"other-calibration"}
            : Evidence{"calibrated-for-other-dtype",
                       {{"calibrated", calibration->dtype()}, {"used", tolerances.dtype()}}});
  }
  if (!in.is_first_step) return notes;
  const RunInfo& info = in.candidate.info();
  if (!info.has_settings || !in.reference.info().has_settings)
    notes.push_back(Evidence{"no-settings", {{"candidate", !info.has_settings}}});
  for (const RunInfo* run : {&in.reference.info(), &info}) {
    if (run->first_loss_scale > run->backward_scale && in.reference.step() == 0)
      notes.push_back(Evidence{"loss-scale-lowered",
                               {{"first", run->first_loss_scale.value_or(0)},
                                {"used", run->backward_scale.value_or(1)}}});
  }
  if (info.outside_parameters > 0)
    notes.push_back(Evidence{"outside-parameters", {{"count", info.outside_parameters}}});
  for (const auto& [key, matched] : info.patterns) {
    if (!matched)
      notes.push_back(Evidence{"unused-pattern", {{"option", key.first}, {"pattern", key.second}}});
  }
  if (auto coarser = coarser_candidate(in)) notes.push_back(*coarser);
  return notes;
}

std::vector<Evidence> notes_on_translation(const CheckInput& in) {
  std::vector<Evidence> notes;
  const Translation& translation = in.runs.translation;
  if (translation.step_offset != 0)
    notes.push_back(Evidence{"resumed", {{"step", translation.step_offset}}});
  if (translation.decodes) notes.push_back(Evidence{"decoding-joined"});
  for (const RunGraph* run : {&in.reference, &in.candidate}) {
    const RunInfo& info = run->info();
    const bool candidate = run == &in.candidate;
    if (!info.compiled.empty()) {
      notes.push_back(Evidence{"ran-compiled",
                               {{"candidate", candidate},
                                {"first", *info.compiled.begin()},
                                {"more", info.compiled.size() - 1},
                                {"graph", !info.cuda_graphs.empty()}}});
    }
    if (!info.uncompiled.empty())
      notes.push_back(Evidence{"not-compiled", {{"candidate", candidate}}});
  }
  return notes;
}

std::vector<Evidence> notes_on_exactness(const CheckInput& in) {
  std::vector<Evidence> notes;
  if (in.reference.uses_fp8() || in.candidate.uses_fp8()) notes.push_back(Evidence{"fp8-on-twins"});
  for (const auto& [result, dtype] : in.results.precision_drops) {
    if (result == in.results.first_rounded_start) {
      notes.push_back(
          Evidence{"rounded-start",
                   {{"tensor", result->id()}, {"weight", result->id().role == Role::weight}}});
    }
    notes.push_back(
        Evidence{"precision-left",
                 {{"tensor", result->id()}, {"step", result->id().step}, {"dtype", dtype}}});
  }
  return notes;
}

}  // namespace ttrace
