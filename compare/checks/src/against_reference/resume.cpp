#include <algorithm>
#include <cmath>

#include "checks/check.h"
#include "graph/settings.h"
#include "measure/scan.h"

namespace ttrace {
namespace {

class ResumeCheck {
 public:
  explicit ResumeCheck(const CheckInput& in) : in_(in) {}

  std::vector<Finding> run() && {
    if (in_.is_first_step) check_start();
    for (const TensorResult& result : in_.results.all) {
      if (result.id().role != Role::update || result.pair.candidate == nullptr) continue;
      const OptimizerSettings ours = settings_of(in_.reference, result.id());
      const OptimizerSettings theirs = settings_of(in_.candidate, result.id());
      const auto values = [&](const char* key) {
        return std::pair(ours.find(key).value_or(NAN), theirs.find(key).value_or(NAN));
      };
      if (const auto [a, b] = values("step");
          std::abs(a - b) > 0 && !found_.contains("lost-moments"))
        add(result, Evidence{"lost-step-count", {{"reference", a}, {"candidate", b}}});
      if (const auto [a, b] = values("lr"); std::abs(a - b) > epsilon(DType::f32) * std::abs(a))
        add(result, Evidence{"lost-schedule", {{"reference", a}, {"candidate", b}}});
    }
    if (in_.is_first_step && findings_.empty()) check_masters_by_hand();
    return std::move(findings_);
  }

 private:
  /// One finding for each kind of state, about the run as a whole.
  void add(const TensorResult& shown_by, Evidence evidence) {
    if (in_.runs.rules.ignores(shown_by.id()) || !found_.insert(evidence.kind).second) return;
    Finding& finding =
        findings_.emplace_back(finding_on(shown_by.id(), Phase::setup, in_.candidate.ranks()));
    finding.subject = finding.module = "";
    finding.cause = Cause::not_restored;
    finding.evidence = {std::move(evidence)};
  }

  void check_start() {
    // Only then is the checkpoint the reference's own, and not one that has drifted from it.
    bool same_weights = true;
    const bool is_own_checkpoint = has_same_moments();
    for (const TensorResult& result : in_.results.all) {
      if (result.id().role != Role::weight || !result.comparison) continue;
      same_weights = same_weights && result.statistics().error == 0;
      const double rounding = epsilon(Allowances::storage_dtype(result.pair));
      if (result.status == Status::failed ||
          (is_own_checkpoint && result.statistics().error > rounding))
        add(result, Evidence{"lost-weights", {{"name", parameter_name(result.id())}}});
    }
    for (const TensorResult& result : in_.results.all) {
      if (result.id().role == Role::state) check_moment(result, same_weights);
      if (result.id().role == Role::master && same_weights) check_master(result);
    }
    const Tensor* input = first_input(in_.reference);
    if (input != nullptr && !in_.runs.samples.complete()) {
      add(in_.results.all[input->index],
          Evidence{"lost-data-position",
                   {{"lost", in_.runs.samples.lost.size()},
                    {"total", in_.runs.samples.reference.samples.size()}}});
    }
    // Another layout draws other masks in any case.
    const TensorResult* mask = in_.results.first_other_mask;
    if (mask != nullptr && same_weights && in_.runs.samples.same_microbatches &&
        in_.candidate.files().size() == in_.reference.files().size())
      add(*mask, Evidence{"lost-random-state", {{"tensor", mask->id()}}});
  }

  [[nodiscard]] std::optional<Statistics> measured(const TensorResult& like, const Tensor* ours,
                                                   const Tensor* theirs) const {
    if (!like.comparison || ours == nullptr || theirs == nullptr ||
        !(ours->missing() + theirs->missing()).empty())
      return std::nullopt;
    const auto found = in_.aligner.compare(
        {ours, theirs, {.rows_are_dim0 = true}, fixed_tolerance(0)}, like.layout());
    return found ? std::optional(found->statistics()) : std::nullopt;
  }

  [[nodiscard]] bool has_same_moments() const {
    return std::ranges::any_of(in_.results.all, [&](const TensorResult& state) {
      if (state.id().role != Role::state) return false;
      const auto s =
          measured(state, in_.reference.find(start_of(state)), in_.candidate.find(start_of(state)));
      return s && s->count > 1 && s->reference_norm > 0 && s->error == 0;
    });
  }

  static TensorId start_of(const TensorResult& state) {
    TensorId id = state.id();
    id.role = Role::start_state;
    return id;
  }

  void check_moment(const TensorResult& state, bool same_weights) {
    const TensorId id = start_of(state);
    const Tensor* ours = in_.reference.find(id);
    const Tensor* theirs = in_.candidate.find(id);
    if (state.pair.candidate == nullptr || !in_.candidate.info().has_start_state ||
        (ours != nullptr && is_zero(in_.executor, ours->shards)))
      return;
    const bool is_empty = theirs == nullptr || is_zero(in_.executor, theirs->shards);
    const auto s = same_weights ? measured(state, ours, theirs) : std::nullopt;
    if (is_empty ? ours != nullptr || state.status == Status::failed
                 : s && s->error > 4 * epsilon(finer(ours->real_dtype(), DType::f32))) {
      add(state,
          Evidence{"lost-moments",
                   {{"tensor", state.id()}, {"name", parameter_name(id)}, {"empty", is_empty}}});
    }
  }

  /// The masters may differ after the step only by what the updates differ by.
  void check_master(const TensorResult& master) {
    const TensorId& id = master.id();
    const auto updates = measured(master, in_.reference.find(id, Role::update),
                                  in_.candidate.find(id, Role::update));
    if (!updates) return;
    const Statistics& s = master.statistics();
    const double rounding = epsilon(Allowances::storage_dtype(master.pair)) * s.reference_norm;
    if (s.difference_norm > (1.25 * updates->difference_norm) + (4 * rounding))
      add(master, Evidence{"lost-masters", {{"name", parameter_name(id)}, {"error", s.error}}});
  }

  /// These are in no trace. But from equal weights and gradients, the step must leave equal
  /// weights.
  void check_masters_by_hand() {
    const auto differs = [](const TensorResult& result) {
      const Role role = result.id().role;
      return (role == Role::weight || role == Role::gradient) &&
             (!result.comparison || result.statistics().error != 0);
    };
    if (std::ranges::any_of(in_.results.all, differs)) return;
    for (const TensorResult& weight : in_.results.all) {
      const TensorId& id = weight.id();
      if (id.role != Role::weight) continue;
      const OptimizerSettings settings = settings_of(in_.candidate, id);
      if (!settings.find("master_by_hand") ||
          settings.find("lr") != settings_of(in_.reference, id).find("lr"))
        continue;
      const auto left = measured(weight, in_.reference.find(id, Role::final_value),
                                 in_.candidate.find(id, Role::final_value));
      if (left && left->error > 0)
        add(weight, Evidence{"lost-own-masters", {{"name", parameter_name(id)}}});
    }
  }

  const CheckInput& in_;
  std::vector<Finding> findings_;
  std::set<std::string_view> found_;
};

}  // namespace

/// A resumed run must go on with all that the reference had at that step.
CheckResult check_resume(const CheckInput& in, Turn turn) {
  if (turn != Turn::same_data || in.runs.translation.step_offset == 0) return {};
  return {ResumeCheck(in).run()};
}

}  // namespace ttrace
