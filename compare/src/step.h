#pragma once

#include <deque>
#include <unordered_map>

#include "tolerances.h"

namespace ttrace {

/// What became of one tensor of the reference.
struct Outcome {
  enum class State : std::uint8_t {
    matched,
    failed,
    missing,  ///< The candidate has nothing that lines up with it.
    excused,  ///< Not compared, for a reason that allows a match.
    unsure,   ///< It differs, but perhaps only by the fall of a tie; or cannot be judged.
  };

  Question question;
  Phase phase = Phase::setup;
  State state = State::missing;
  std::string reason;      ///< Why it was not compared.
  std::optional<Fit> fit;  ///< Without its alignment, which is large; see `Step::aligned`.
  double replica_gap = 0;  ///< The error among the candidate's replicas, if each matched.

  [[nodiscard]] const Tensor& tensor() const { return *question.reference; }
  [[nodiscard]] const TensorId& id() const { return question.reference->id; }
};

/// What holds for all steps of a comparison.
struct Setting {
  const Rules& rules;
  Margins margins;
  std::optional<Calibration> plain;
  std::optional<Calibration> isolated;  ///< Set only if the candidate ran in isolation.
  bool isolation = false;
  bool planning = false;  ///< Every tensor's layout is needed, downstream of a fault too.
};

/// One step of both runs, lined up and judged tensor by tensor. It does not say whose fault a
/// difference is. Outcomes point into it, so it stays where it is made.
struct Step {
  Step(std::vector<TraceFile> reference_files, std::vector<TraceFile> candidate_files,
       const Setting& shared)
      : setting(shared),
        rules(shared.rules),
        reference(std::move(reference_files)),
        candidate(std::move(candidate_files), &reference, rules),
        samples(match_samples(reference, candidate)),
        aligner(samples, rules),
        tolerances(reference, candidate, samples, shared.plain, shared.isolated, shared.margins) {}

  const Setting& setting;

  const Rules& rules;
  Catalog reference;
  Catalog candidate;
  SampleMap samples;
  Aligner aligner;
  Tolerances tolerances;

  std::deque<Outcome> outcomes;                           ///< In execution order.
  std::unordered_map<const Tensor*, Outcome*> by_tensor;  ///< The reference's.
  /// Each parameter's one layout, by its full name.
  std::map<std::string, Hypothesis> layouts;
  std::set<std::string> padded;
  /// Activation gradients of the candidate are this many times the reference's.
  double gradient_factor = 1;
  const Outcome* other_mask = nullptr;  ///< The first dropout mask that differs.
  const Outcome* first_tie = nullptr;   ///< The first choice that went the other way.
  double tied_share = 0;                ///< The shares of rows that did, added over all choices.
  std::deque<RowMap> row_maps;
  std::deque<Tensor> guided;

  [[nodiscard]] const Outcome* find(const TensorId& id) const {
    const auto found = by_tensor.find(reference.find(id));
    return found == by_tensor.end() ? nullptr : found->second;
  }

  /// The outcome's fit, with its alignment made anew.
  [[nodiscard]] Fit aligned(const Outcome& outcome) const {
    Fit fit = outcome.fit.value();
    fit.alignment = aligner.align(outcome.question, fit.hypothesis).value();
    return fit;
  }

  /// The statistics of another role of the same parameter, if it was compared.
  [[nodiscard]] const Statistics* statistics(TensorId id, Role role) const {
    id = weight_of(std::move(id));
    id.role = role;
    const Outcome* outcome = find(id);
    return outcome != nullptr && outcome->fit ? &outcome->fit->statistics() : nullptr;
  }
};

[[nodiscard]] inline std::string parameter_name(const TensorId& id) {
  return join_name(id.module, weight_of(id).path);
}

/// Whether an isolated run is to go on with the reference's values in this tensor's place.
[[nodiscard]] bool can_be_substituted(const Outcome& outcome);
/// Whether it did, on every rank, and with values that were not garbled by a wrong layout.
[[nodiscard]] bool was_substituted(const Outcome& outcome);

/// Fills in the step's outcomes. `previous` is the step just before it, if that was traced.
/// `diverged` says that an earlier step already did.
void judge_step(Step& step, const Step* previous, bool diverged);

}  // namespace ttrace
