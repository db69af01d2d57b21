#include <algorithm>

#include "checks/check.h"
#include "graph/settings.h"

namespace ttrace {
namespace {

/// An integer counts without rounding.
bool is_coarser(DType theirs, DType ours) {
  return epsilon(theirs) > std::max(epsilon(ours), is_floating(ours) ? 0 : epsilon(DType::f32));
}

/// Whether the block has changed a buffer, or a parameter that no optimizer steps.
bool changes_in_block(const RunGraph& run, const Tensor& start) {
  const Tensor* last = run.find(start.id, Role::final_value);
  const auto checksum = [](const Shard& shard) { return shard.record->checksum; };
  return last != nullptr && last->shard_shape() == start.shard_shape() &&
         last->real_dtype() == start.real_dtype() &&
         !std::ranges::equal(start.shards, last->shards, {}, checksum, checksum);
}

/// A master may also be out of sight, or among the optimizer's state, under a name of its own.
bool may_keep_other_master(const RunGraph& run, const TensorId& id) {
  const OptimizerSettings settings = settings_of(run, id);
  if (settings.dtypes.contains("master.dtype"))
    return !is_coarser(settings.dtypes.at("master.dtype"), DType::f32);
  return (run.info().has_settings && settings.numbers.empty()) ||
         std::ranges::any_of(run.tensors(), [&](const Tensor* state) {
           return state->id.role == Role::state && state->id.module == id.module &&
                  weight_of(state->id).path == id.path &&
                  !is_coarser(state->real_dtype(), DType::f32) &&
                  run.info().role_of(NameOf::state, state->id.path.substr(id.path.size() + 1)) ==
                      NameRole::none;
         });
}

/// Whether a coarser dtype loses something of this tensor from step to step.
bool lasts(const CheckInput& in, const TensorResult& result) {
  switch (result.id().role) {
    case Role::master: return !may_keep_other_master(in.candidate, result.id());
    case Role::state: return true;
    case Role::weight:
      return in.reference.find(result.id(), Role::master) == nullptr &&
             changes_in_block(in.reference, result.tensor());
    case Role::buffer:
      // A mask of zeros and ones is as good in any dtype.
      return changes_in_block(in.reference, result.tensor()) ||
             (result.comparison && result.statistics().error > 0);
    default: return false;
  }
}

/// A model that was cast as a whole has its buffers cast too, and its state unless it has masters.
bool is_on_purpose(const CheckInput& in, const TensorId& id, DType dtype) {
  const DType model = in.candidate.weight_dtype();
  const Tensor* master = in.candidate.find(id, Role::master);
  return is_coarser(model, in.reference.weight_dtype()) && !is_coarser(dtype, model) &&
         (master == nullptr || !is_coarser(dtype, master->real_dtype()));
}

/// State that is not stored, such as a step count, has only its dtype on record.
std::optional<Evidence> coarser_small_state(const CheckInput& in, const TensorId& id) {
  const OptimizerSettings ours = settings_of(in.reference, id);
  for (const auto& [key, dtype] : settings_of(in.candidate, id).dtypes) {
    const std::string name = key.substr(0, key.rfind('.'));
    if (!ours.dtypes.contains(key) && !ours.find(name)) continue;
    const DType other = ours.dtypes.contains(key) ? ours.dtypes.at(key) : DType::i64;
    if (!is_coarser(dtype, other) || is_on_purpose(in, id, dtype)) continue;
    TensorId state = id;
    state.role = Role::state;
    state.path = join_name(id.path, name);
    return Evidence{"coarser-state",
                    {{"tensor", state}, {"candidate", dtype}, {"reference", other}}};
  }
  return std::nullopt;
}

}  // namespace

/// State in a coarser dtype is within round-off in each step, and loses the small updates of all.
CheckResult check_lasting_dtypes(const CheckInput& in, Turn turn) {
  if (turn != Turn::settings) return {};
  std::map<std::string, Finding*> by_parameter;
  std::deque<Finding> findings;
  for (const TensorResult& result : in.results.all) {
    const TensorId& id = result.id();
    const Tensor* theirs = result.pair.candidate;
    if (is_activation(id.role) || theirs == nullptr || in.runs.rules.ignores(id) ||
        !theirs->missing().empty() || !result.tensor().missing().empty())
      continue;
    auto evidence = id.role == Role::update ? coarser_small_state(in, id) : std::nullopt;
    if (is_coarser(theirs->real_dtype(), result.tensor().real_dtype()) &&
        !is_on_purpose(in, id, theirs->real_dtype()) && lasts(in, result)) {
      evidence = Evidence{"coarser-state",
                          {{"tensor", id},
                           {"candidate", theirs->real_dtype()},
                           {"reference", result.tensor().real_dtype()}}};
    }
    if (!evidence) continue;
    Finding*& finding = by_parameter[parameter_name(id)];
    if (finding == nullptr)
      finding = &findings.emplace_back(finding_on(id, result.phase, theirs->ranks()));
    finding->cause = Cause::low_precision;
    finding->evidence.push_back(std::move(*evidence));
  }
  return {{findings.begin(), findings.end()}};
}

}  // namespace ttrace
