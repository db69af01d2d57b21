#include <algorithm>
#include <cmath>

#include "graph/settings.h"
#include "measure/scan.h"
#include "replicas.h"

namespace ttrace {
namespace {

class TrainingCheck {
 public:
  explicit TrainingCheck(const CheckInput& in) : in_(in), run_(in.candidate), info_(run_.info()) {}

  CheckResult run() && {
    const auto is_update = [](const Tensor* tensor) { return tensor->id.role == Role::update; };
    if (std::ranges::none_of(run_.tensors(), is_update)) return {};
    for (const Tensor* weight : run_.tensors()) {
      if (weight->id.role != Role::weight || !weight->missing().empty() ||
          in_.runs.rules.ignores(weight->id))
        continue;
      ++checked_.tested;
      check(*weight);
    }
    note_rounding();
    return std::move(checked_);
  }

 private:
  void add(const Tensor& weight, Phase phase, Cause cause, Evidence evidence) {
    Finding& finding = checked_.findings.emplace_back(finding_on(weight.id, phase, weight.ranks()));
    finding.cause = cause;
    finding.evidence = {std::move(evidence)};
  }

  /// One step proves little: optimizers may take turns, and layers be skipped.
  [[nodiscard]] bool never_has(TensorId id, Role role) const {
    if (!in_.is_last_step || run_.find(id, role) != nullptr) return false;
    --id.step;
    return in_.candidate_before == nullptr || in_.candidate_before->find(id, role) == nullptr;
  }

  void check(const Tensor& weight) {
    const TensorId& id = weight.id;
    const std::string name = parameter_name(weight.shards.front().record->id);
    const Tensor* gradient = run_.find(id, Role::gradient);
    const Tensor* update = run_.find(id, Role::update);
    if (const auto frozen = info_.frozen.find(name); frozen != info_.frozen.end()) {
      // One that no optimizer holds may be an average, which the script itself moves.
      const auto moved =
          compare_exactly(in_.executor, &weight, run_.find(id, Role::final_value), {});
      if (frozen->second && moved && moved->replicas.size() == 1 && !moved->passes())
        add(weight, Phase::optimizer, Cause::update_rule, Evidence{"frozen-moves"});
    } else if (info_.stepped_twice.contains(name)) {
      add(weight, Phase::optimizer, Cause::update_rule, Evidence{"stepped-twice"});
    } else if (gradient == nullptr) {
      if (never_has(id, Role::gradient) && !run_.is_expert(id)) explain_no_gradient(weight);
    } else if (!gradient->missing().empty() || is_zero(in_.executor, gradient->shards)) {
      return;
    } else if (update == nullptr) {
      if (never_has(id, Role::update) && info_.outside_parameters == 0)
        add(weight, Phase::optimizer, Cause::never_ran, Evidence{"no-optimizer"});
    } else if (update->missing().empty()) {
      check_movement(weight, *gradient, *update);
    }
  }

  /// Whether a module returns the call's result, unused, beside one that is used. A vision tower
  /// does so with its last layer's.
  [[nodiscard]] bool is_returned_unused(const CallNode* call) const {
    std::set<std::uint64_t> unused;
    for (;; call = &run_.call(call->parent)) {
      const bool is_used = std::ranges::any_of(
          call->tensors, [](const Tensor* tensor) { return tensor->id.role == Role::output_grad; });
      for (const Tensor* tensor : call->tensors) {
        if (tensor->id.role != Role::output) continue;
        const auto checksum = tensor->shards.front().record->checksum;
        if (!is_used) unused.insert(checksum);
        if (is_used && unused.contains(checksum) &&
            run_.find(tensor->id, Role::output_grad) == nullptr)
          return true;
      }
      if (is_used || call->parent < 0) return false;
    }
  }

  /// A model may have a part that its loss does not use, such as a second head.
  void explain_no_gradient(const Tensor& weight) {
    const CallNode* call = run_.find_call(weight.id.module, 0);
    const auto is_used = [&](const Tensor* later) {
      return later->id.role == Role::output_grad && later->call >= 0 &&
             run_.call(later->call).depth_before >= call->depth_before &&
             run_.call(later->call).children.empty();
    };
    if (call != nullptr && std::ranges::any_of(run_.tensors(), is_used) &&
        !is_returned_unused(call)) {
      add(weight, Phase::gradients, Cause::never_ran, Evidence{"cut-off"});
    } else {
      unused_.push_back(parameter_name(weight.id));
    }
  }

  [[nodiscard]] double rms_of(const Tensor& tensor) const {
    double largest = 0;
    for (const Shard& shard : without_repeats(tensor.shards)) {
      if (shard.record->range.size() > 0)
        largest = std::max(largest, compare_shards(in_.executor, shard, shard).reference_rms());
    }
    return largest;
  }

  void check_movement(const Tensor& weight, const Tensor& gradient, const Tensor& update) {
    const OptimizerSettings settings = settings_of(run_, weight.id);
    const Tensor* master = run_.find(weight.id, Role::master);
    const double lr = std::abs(settings.find("lr").value_or(0));
    if (lr == 0 || master == nullptr) return;
    const bool moves = !is_zero(in_.executor, update.shards);
    if (size_of(master->real_dtype()) == 2 && !settings.find("master_by_hand")) {
      count_lost_updates(*master, update);
      if (!moves) stuck_.push_back(parameter_name(weight.id));
    } else if (!moves && is_finite(in_.executor, gradient)) {
      const double size = rms_of(gradient) / info_.loss_scale.value_or(1);
      const double step =
          lr * (settings.find("eps") ? size / (size + *settings.find("eps")) : size);
      if (step > 16 * epsilon(master->real_dtype()) * rms_of(*master) && !info_.first_loss_scale)
        add(weight, Phase::optimizer, Cause::zeros, Evidence{"does-not-move"});
    }
  }

  /// Of the elements whose gradient is not zero, how many the rounded weight does not follow.
  void count_lost_updates(const Tensor& master, const Tensor& update) {
    constexpr std::int64_t kSample = 4096;
    const Shard& step = update.shards.front();
    const Shard& gradient = run_.find(update.id, Role::gradient)->shards.front();
    if (!step.record->keeps_same_elements(*gradient.record) ||
        !step.record->keeps_same_elements(*master.shards.front().record))
      return;
    const auto count = static_cast<std::size_t>(std::min(kSample, step.record->kept_elements()));
    std::array<std::vector<double>, 3> values;
    const std::array shards = {&step, &gradient, &master.shards.front()};
    for (std::size_t i = 0; i < shards.size(); ++i) {
      values.at(i).resize(count);
      widen(shards.at(i)->values(), values.at(i));
    }
    const double share = static_cast<double>(step.record->range.size()) /
                         static_cast<double>(std::max<std::size_t>(count, 1));
    const DType dtype = coarse_dtype_ = master.real_dtype();
    for (std::size_t i = 0; i < count; ++i) {
      if (values[1][i] == 0) continue;
      pushed_ += share;
      // On twins, the update is whole, and the weight before it may not be a number of the dtype.
      const double before = round_to(dtype, values[2][i] - values[0][i]);
      if (round_to(dtype, before + values[0][i]) == before) lost_ += share;
    }
  }

  void note_rounding() {
    if (!unused_.empty())
      checked_.notes.push_back(Evidence{
          "unused-parameters", {{"first", unused_.front()}, {"more", unused_.size() - 1}}});
    const double share = pushed_ > 0 ? lost_ / pushed_ : 0;
    // Training without master weights is a common choice, and always loses many updates.
    if (share > 0.99) {
      checked_.findings.push_back(
          {.phase = Phase::optimizer,
           .step = run_.step(),
           .ranks = run_.ranks(),
           .cause = Cause::low_precision,
           .evidence = {Evidence{"updates-round-away",
                                 {{"share", 100 * share}, {"dtype", coarse_dtype_}}}}});
    } else if (share > 0.5 && in_.is_last_step) {
      checked_.notes.push_back(
          Evidence{"updates-round-away", {{"share", 100 * share}, {"dtype", coarse_dtype_}}});
    } else if (!stuck_.empty() && in_.is_last_step) {
      checked_.notes.push_back(Evidence{
          "update-rounds-away",
          {{"first", stuck_.front()}, {"more", stuck_.size() - 1}, {"dtype", coarse_dtype_}}});
    }
  }

  const CheckInput& in_;
  const RunGraph& run_;
  const RunInfo& info_;
  CheckResult checked_;
  std::vector<std::string> unused_;
  std::vector<std::string> stuck_;
  DType coarse_dtype_ = DType::bf16;
  double pushed_ = 0;
  double lost_ = 0;
};

}  // namespace

/// Each trainable parameter is in one optimizer, gets a gradient and moves. A frozen one does not.
CheckResult check_training(const CheckInput& in, Turn turn) {
  if (turn != Turn::training || !in.candidate.info().knows_training) return {};
  return TrainingCheck(in).run();
}

}  // namespace ttrace
