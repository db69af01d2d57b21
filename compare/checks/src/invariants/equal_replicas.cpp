#include <algorithm>

#include "replicas.h"

namespace ttrace {
namespace {

class ReplicaCheck {
 public:
  explicit ReplicaCheck(const CheckInput& in) : in_(in), run_(in.candidate), replicas_(in) {}

  CheckResult of_parameters(std::initializer_list<Role> roles) && {
    for (const Tensor* tensor : run_.tensors()) {
      const TensorId& id = tensor->id;
      if (std::ranges::count(roles, id.role) == 0 || is_each_ranks_own(id)) continue;
      // Kernels that add with atomics let gradients part a little, and so all that follows them.
      if (id.role != Role::gradient && follows_gap(id)) continue;
      for (const auto& shards : replicas_.replicas_of(*tensor)) compare(*tensor, shards);
    }
    // A wrong gradient spoils those of all modules before it, so the last module comes first.
    std::ranges::stable_sort(checked_.findings, std::greater(), [&](const Finding& finding) {
      const CallNode* call = run_.find_call(finding.module, 0);
      return call != nullptr && finding.phase == Phase::gradients ? call->depth_before : 0;
    });
    return std::move(checked_);
  }

  CheckResult of_activations() && {
    const Tensor* input = first_input(run_);
    for (const Tensor* tensor : run_.tensors()) {
      if (input == nullptr || tensor->call < 0 || !tensor->missing().empty()) continue;
      for (const auto& [key, shards] : declared_replicas(*tensor, *input)) {
        if (shards.size() > 1) compare(*tensor, shards);
      }
      if (!checked_.findings.empty()) break;  // All after it differ too.
    }
    return std::move(checked_);
  }

 private:
  [[nodiscard]] bool is_each_ranks_own(const TensorId& id) const {
    if (id.role == Role::buffer)
      return run_.info().role_of(NameOf::buffer, id.path) == NameRole::statistic;
    if (id.role != Role::gradient) return false;
    // An optimizer that is sharded by hand reduces the gradients elsewhere.
    const Tensor* update = run_.find(id, Role::update);
    return (update == nullptr &&
            (awaits_reduction(run_, id) || run_.info().pending_sync == PendingSync::declared)) ||
           (update != nullptr && run_.info().outside_parameters > 0 &&
            without_repeats(update->shards).size() < without_repeats(run_.find(id)->shards).size());
  }

  [[nodiscard]] bool follows_gap(TensorId id) const {
    const RunGraph* run = id.role == Role::weight ? in_.candidate_before : &run_;
    if (run == nullptr || id.role == Role::buffer) return false;
    id.step = run->step();
    const Tensor* gradient = run->find(id, Role::gradient);
    if (gradient == nullptr || (run == &run_ && is_each_ranks_own(gradient->id))) return false;
    return std::ranges::any_of(replicas_.replicas_of(*gradient), [](const auto& shards) {
      return without_repeats(shards).size() > 1;
    });
  }

  /// Ranks that got the same input to the model, and declare the tensor replicated along an axis.
  [[nodiscard]] std::map<std::vector<std::uint64_t>, std::vector<Shard>> declared_replicas(
      const Tensor& tensor, const Tensor& input) const {
    std::map<std::pair<int, int>, std::uint64_t> fed;
    std::map<std::vector<std::uint64_t>, std::vector<Shard>> sets;
    for (const Shard& shard : tensor.shards) {
      if (declared_part(shard).size() == shard.record->layout.size()) continue;
      for (const Shard& given : fed.empty() ? std::span(input.shards) : std::span<const Shard>())
        fed[{given.stage_rank, given.microbatch}] = given.record->checksum;
      std::vector<std::uint64_t> key = {fed[{shard.stage_rank, shard.microbatch}],
                                        static_cast<std::uint64_t>(shard.microbatch)};
      for (const auto& part : {declared_part(shard), position_on(run_, shard.rank, NameRole::data),
                               position_on(run_, shard.rank, NameRole::context)})
        key.insert(key.end(), part.begin(), part.end());
      key.insert(key.end(), shard.record->shape.begin(), shard.record->shape.end());
      sets[key].push_back(shard);
    }
    return sets;
  }

  void compare(const Tensor& tensor, const std::vector<Shard>& shards) {
    const TensorId& id = tensor.id;
    if (in_.runs.rules.ignores(id)) return;
    ++checked_.tested;
    for (const Shard& other : std::span(shards).subspan(1)) {
      if (other.record->checksum == shards[0].record->checksum) continue;
      const Statistics s = compare_shards(in_.executor, shards[0], other);
      const bool is_computed = id.role == Role::gradient || is_activation(id.role);
      const double limit = is_computed ? in_.results.tolerances.replica_limit(
                                             {.id = id, .shards = shards}, s.count, 0)
                                       : 4 * epsilon(finer(tensor.compared_in(), DType::f32));
      if (s.error <= limit && s.non_finite == 0) continue;
      checked_.findings.push_back(finding_for(tensor, {shards[0].rank, other.rank}, is_computed));
      checked_.findings.back().excess = {Statistic::error, s.error, limit};
      return;
    }
  }

  [[nodiscard]] Finding finding_for(const Tensor& tensor, const std::vector<int>& ranks,
                                    bool is_computed) const {
    const TensorId& id = tensor.id;
    Finding finding = finding_on(id, phase_of(tensor), ranks);
    if (tensor.call >= 0)
      finding.subject = finding.module = run_.module_of(run_.producer_of(tensor));
    finding.cause = is_computed ? Cause::missing_reduction : Cause::replicas_disagree;
    finding.evidence = {
        is_computed
            ? Evidence{"unreduced-replicas",
                       {{"ranks", ranks}, {"tensor", id}, {"axis", axis_of_group(run_, ranks)}}}
            : Evidence{"parted-replicas", {{"ranks", ranks}, {"tensor", id}}}};
    return finding;
  }

  const CheckInput& in_;
  const RunGraph& run_;
  ReplicaMap replicas_;
  CheckResult checked_;
};

}  // namespace

/// Ranks that hold the same part of a tensor must hold the same values.
CheckResult check_equal_replicas(const CheckInput& in, Turn turn) {
  if (in.candidate.files().size() < 2) return {};
  switch (turn) {
    case Turn::starting_replicas:
      return ReplicaCheck(in).of_parameters({Role::weight, Role::buffer});
    case Turn::activation_replicas: return ReplicaCheck(in).of_activations();
    case Turn::gradient_replicas: return ReplicaCheck(in).of_parameters({Role::gradient});
    case Turn::optimizer_replicas:
      return ReplicaCheck(in).of_parameters({Role::state, Role::master});
    default: return {};
  }
}

}  // namespace ttrace
