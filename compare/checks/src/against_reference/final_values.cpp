#include <algorithm>

#include "checks/check.h"

namespace ttrace {
namespace {

/// One run's records of a parameter or a buffer.
struct History {
  History(const RunGraph& run, const Tensor& first, const InferredLayout& sharding)
      : start(&first),
        master(run.find(first.id, Role::master)),
        last(run.find(first.id, Role::final_value)),
        layout(sharding) {}

  /// How the block changed it after the optimizer had, or else since its start.
  [[nodiscard]] std::optional<Comparison> late_change(Executor& executor) const {
    const Tensor* before = master != nullptr ? master : start;
    const auto checksum = [](const Shard& shard) { return shard.record->checksum; };
    if (std::ranges::equal(before->shards, last->shards, {}, checksum, checksum))
      return std::nullopt;
    auto change = compare_exactly(executor, before, last, layout);
    return passes(change) ? std::nullopt : change;
  }

  /// Whether this step began with what the block before left. A job may also gather its weights,
  /// or reduce a buffer, only as the next step needs them.
  [[nodiscard]] bool began_as_left(Executor& executor, const RunGraph& before) const {
    TensorId id = start->id;
    id.step = before.step();
    return passes(compare_exactly(executor, before.find(id, Role::final_value), start, layout));
  }

  const Tensor* start;
  const Tensor* master;
  const Tensor* last;
  const InferredLayout& layout;
};

/// It may differ as it did before, and by a share of what the reference's script did to it.
ToleranceOf tolerance_of_parameter(const CheckInput& in, const TensorResult& weight,
                                   const std::optional<Comparison>& change) {
  const Statistics* master = in.results.statistics(weight.id(), Role::master);
  const double moved = change ? change->statistics().difference_norm : 0;
  return Tolerances::bounded(
      Allowances::carried_difference(master != nullptr ? master : &weight.statistics()) +
          (in.results.share_of_movement() * moved),
      Allowances::storage_dtype(weight.pair));
}

/// Whether the step before shows that a block ends with all its updates in the model. It cannot if
/// they were too small to change anything.
bool ends_with_updates_applied(const CheckInput& in) {
  bool moved = false;
  for (const TensorResult& result : in.results.all) {
    if (result.id().role != Role::weight || result.status != Status::matched) continue;
    const History ours(in.reference, result.tensor(), result.layout().reference);
    const History theirs(in.candidate, *result.pair.candidate, result.layout().candidate);
    if (ours.master == nullptr) continue;
    if (!ours.began_as_left(in.executor, in.previous->reference) ||
        !theirs.began_as_left(in.executor, in.previous->candidate))
      return false;
    TensorId id = result.id();
    --id.step;
    moved = moved || !passes(compare_exactly(in.executor, in.previous->candidate.find(id),
                                             theirs.start, theirs.layout));
  }
  return moved;
}

void compare_final_values(const CheckInput& in, const TensorResult& start,
                          std::optional<bool>& updates_applied, CheckResult& checked) {
  const History ours(in.reference, start.tensor(), start.layout().reference);
  const History theirs(in.candidate, *start.pair.candidate, start.layout().candidate);
  if (ours.last == nullptr || theirs.last == nullptr || !ours.last->missing().empty() ||
      !theirs.last->missing().empty() || in.runs.rules.ignores(ours.last->id))
    return;
  const auto our_change = ours.late_change(in.executor);
  const auto their_change = theirs.late_change(in.executor);
  if (!our_change && !their_change) return;
  const bool trained = ours.master != nullptr || theirs.master != nullptr;
  // An isolated step begins with the reference's values, and so tells nothing of the step before.
  const bool continues = in.previous != nullptr && !in.isolated;
  if (trained && !continues) return;
  if (trained && !updates_applied) updates_applied = ends_with_updates_applied(in);
  if (trained && updates_applied == false) return;
  if (continues && (!ours.began_as_left(in.executor, in.previous->reference) ||
                    !theirs.began_as_left(in.executor, in.previous->candidate)))
    return;

  if (trained && their_change && !our_change &&
      their_change->alignment.reference.front().replica_count() == 1) {
    Finding& finding =
        checked.findings.emplace_back(finding_on(start.id(), Phase::optimizer, *their_change));
    finding.cause = Cause::update_rule;
    finding.excess = excess_of(*their_change);
    finding.evidence = {Evidence{"changed-after-update", {{"ranks", finding.ranks}}}};
    return;
  }
  TensorResult last{start.pair, trained ? Phase::optimizer : Phase::setup, Status::failed};
  last.pair.reference = ours.last;
  last.pair.candidate = theirs.last;
  const bool is_buffer = start.id().role == Role::buffer;
  last.pair.tolerance = is_buffer ? in.results.tolerances.computed(start.tensor())
                                  : tolerance_of_parameter(in, start, our_change);
  last.comparison = is_buffer ? in.aligner.search(last.pair, Search::thorough)
                              : in.aligner.compare(last.pair, start.layout());
  if (!last.comparison || last.comparison->passes()) return;
  // Ranks that differ may yet agree as the next step begins.
  if (in.isolated && last.comparison->replicas.size() > 1) return;
  checked.differing.push_back(
      checked.own_results.emplace_back(std::make_unique<TensorResult>(std::move(last))).get());
}

}  // namespace

/// What an earlier step leaves in the weights and buffers is compared as the next one begins. This
/// does the same for the last step.
CheckResult check_final_values(const CheckInput& in, Turn turn) {
  CheckResult checked;
  if (turn != Turn::final_values || !in.is_last_step) return checked;
  std::optional<bool> updates_applied;  // Found only if needed.
  for (const TensorResult& result : in.results.all) {
    const Role role = result.id().role;
    if ((role == Role::weight || role == Role::buffer) && result.status == Status::matched)
      compare_final_values(in, result, updates_applied, checked);
  }
  return checked;
}

}  // namespace ttrace
