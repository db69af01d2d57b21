// Between two runs whose weights differ a little, the loss changes by what the gradients predict.
// The same holds for each module: its outputs' gradients predict what its inputs' and weights' do.
#include <algorithm>
#include <cmath>

#include "inner_products.h"
#include "replicas.h"
#include "ttrace/run.h"

namespace ttrace {
namespace {

/// A test counts if it would show a relative error of this size.
constexpr double kSharp = 1e-3;
/// How far above its measured size round-off may reach.
constexpr double kNoises = 16;

/// One module, with all its calls. The first is the code around the model, whose output is the
/// loss.
struct Balance {
  std::string module;
  std::size_t parent = 0;
  std::vector<std::size_t> children;
  Prediction outputs;
  Prediction losses;  ///< Those of its outputs that are one number.
  Prediction inputs;
  Prediction weights;  ///< Of all in it.
  std::vector<const Tensor*> own_gradients;
  bool has_other_buffers = false;  ///< In the two runs, as after a step. They get no gradient.
  bool is_complete = true;  ///< All its tensors were read, and none of its weights is tied outside.
  Prediction residual;

  [[nodiscard]] bool fails() const {
    return is_complete && std::abs(residual.value) > residual.slack;
  }
  [[nodiscard]] bool is_sharp() const {
    return is_complete && residual.slack < kSharp * residual.size;
  }
};

double nearest(const std::set<double>& factors, double seen) {
  if (!(seen > 0) || !std::isfinite(seen)) return *factors.rbegin();
  return std::ranges::min(factors, {},
                          [&](double factor) { return std::abs(std::log(factor / seen)); });
}

class DerivativeCheck {
 public:
  explicit DerivativeCheck(const CheckInput& in) : in_(in), run_(in.candidate), balances_(1) {
    add_calls();
    add_weights();
    add_buffers();
  }

  CheckResult run() && {
    if (balances_[0].weights.size == 0) return {};
    CheckResult checked;
    if (auto finding = settle_factors()) {
      checked.findings = {*finding};
      return checked;
    }
    for (std::size_t at = balances_.size(); at-- > 0 && balances_[0].fails();) {
      if (balances_[at].has_other_buffers) leave_out(at);
    }
    checked.notes = std::move(notes_);
    // Only the whole model's balance rules out a large fault.
    if (balances_[0].is_sharp())
      checked.tested = std::ranges::count_if(balances_, &Balance::is_sharp);
    else if (!balances_[0].fails())
      checked.notes.push_back(Evidence{"blunt-derivative", {{"step", run_.step()}}});
    // A waived module must hide no other.
    for (std::set<std::size_t> blamed;;) {
      const auto at = balances_[0].fails() ? descend(0) : small_fault();
      if (!at || !blamed.insert(*at).second) break;
      if (!in_.runs.rules.waiver(checked.findings.emplace_back(blame(*at)))) break;
      leave_out(*at);
    }
    return checked;
  }

 private:
  void add_calls() {
    for (const CallNode& call : run_.calls()) {
      if (is_pseudo_module(call.module)) continue;
      const auto [entry, is_new] = index_.try_emplace(call.module, balances_.size());
      if (is_new) {
        const auto parent = call.parent < 0 ? 0 : index_[run_.module_of(call.parent)];
        balances_[parent].children.push_back(balances_.size());
        balances_.push_back({call.module, parent});
      }
      Balance& balance = balances_[entry->second];
      // A tap, or a call that was not captured, has no balance.
      balance.is_complete = balance.is_complete && !call.tensors.empty() && !is_tap(call);
      for (const Tensor* tensor : call.tensors) {
        if (!is_backward(tensor->id.role)) continue;
        const auto term = predict(in_, *tensor);
        Prediction& side = tensor->id.role == Role::output_grad ? balance.outputs : balance.inputs;
        side = side.plus(term.value_or(Prediction{}));
        balance.is_complete = balance.is_complete && term;
        if (tensor->id.role == Role::output_grad && element_count(tensor->shard_shape()) == 1)
          balance.losses = balance.losses.plus(term.value_or(Prediction{}));
      }
    }
    // A module may return its loss and the logits that it came from, which predict the same.
    for (Balance& balance : balances_) {
      const Prediction rest = balance.outputs.plus(balance.losses, -2);
      if (std::abs(rest.value) < kSharp * balance.losses.size) balance.outputs = balance.losses;
    }
  }

  static bool is_tap(const CallNode& call) {
    const Shard& shard = call.tensors.front()->shards.front();
    return shard.file->calls().at(static_cast<std::size_t>(shard.record->call_row)).type == "tap";
  }

  void add_weights() {
    std::multimap<std::string, std::string> other_names;
    for (const auto& [alias, name] : run_.info().aliases) other_names.emplace(name, alias);
    for (const Tensor* gradient : run_.tensors()) {
      if (gradient->id.role != Role::gradient) continue;
      const auto term = predict(in_, *gradient);
      std::vector names = {parameter_name(gradient->id)};
      const auto [begin, end] = other_names.equal_range(names.front());
      for (auto at = begin; at != end; ++at) names.push_back(at->second);
      for (Balance& balance : balances_) {
        const auto inside = std::ranges::count_if(
            names, [&](const std::string& name) { return is_within(name, balance.module); });
        if (inside == 0) continue;
        balance.weights = balance.weights.plus(term.value_or(Prediction{}));
        balance.is_complete = balance.is_complete && term && inside == std::ssize(names);
        if (gradient->id.module == balance.module) balance.own_gradients.push_back(gradient);
      }
    }
  }

  void add_buffers() {
    const auto checksum_of = [](const Shard& shard) { return shard.record->checksum; };
    for (const Tensor* buffer : run_.tensors()) {
      const Tensor* other =
          buffer->id.role == Role::buffer ? in_.reference.find(buffer->id) : nullptr;
      if (other == nullptr ||
          run_.info().role_of(NameOf::buffer, buffer->id.path) == NameRole::statistic ||
          std::ranges::equal(buffer->shards, other->shards, {}, checksum_of, checksum_of))
        continue;
      const auto owner = index_.find(buffer->id.module);
      balances_[owner == index_.end() ? 0 : owner->second].has_other_buffers = true;
    }
  }

  /// Takes what a module's own code adds out of its residual, and out of those around it.
  void leave_out(std::size_t at) {
    double own = balances_[at].residual.value;
    for (const std::size_t child : balances_[at].children)
      own -= balances_[child].is_complete ? balances_[child].residual.value : 0;
    balances_[at].residual.value -= own;
    while (at != 0) balances_[at = balances_[at].parent].residual.value -= own;
  }

  /// What most modules' weight gradients are, over their activations' gradients, and how surely.
  [[nodiscard]] std::optional<std::pair<double, double>> usual_ratio() const {
    std::vector<std::pair<double, double>> ratios;
    for (const Balance& balance : balances_) {
      const Prediction through = balance.outputs.plus(balance.inputs, -1);
      const double doubt = (through.slack / std::abs(through.value)) +
                           (balance.weights.slack / std::abs(balance.weights.value));
      if (balance.is_complete && balance.children.empty() && doubt < kSharp / 10)
        ratios.emplace_back(balance.weights.value / through.value, doubt);
    }
    std::ranges::sort(ratios);
    // Of those that most others agree with, the surest.
    std::tuple<std::int64_t, double, double> best;
    for (const auto& [ratio, doubt] : ratios) {
      const auto agrees = [&, &r = ratio, &d = doubt](const auto& other) {
        return std::abs((other.first / r) - 1) <= d + other.second;
      };
      best = std::max(best, {std::ranges::count_if(ratios, agrees), -doubt, ratio});
    }
    const auto [votes, sureness, ratio] = best;
    return votes > 1 && 2 * votes > std::ssize(ratios) ? std::optional(std::pair(ratio, -sureness))
                                                       : std::nullopt;
  }

  /// By what a correct run may have multiplied the derivative of its ranks' summed losses.
  [[nodiscard]] std::set<double> legal_factors(int ranks_with_losses) const {
    const auto ranks = static_cast<int>(run_.files().size());
    const bool averages = has_whole_mesh(run_) && ranks_with_losses > 0;
    double samples = 0;
    double targets = 0;
    for (const Microbatch& microbatch : in_.batches.microbatches) {
      samples += static_cast<double>(microbatch.rows);
      targets += static_cast<double>(microbatch.targets);
    }
    std::set<double> factors;
    for (int size = 1; size <= ranks; ++size) {
      if (averages ? size != ranks_with_losses : ranks % size != 0) continue;
      const double each =
          static_cast<double>(in_.batches.microbatches.size()) / in_.batches.replicas;
      for (const double count : {1.0, each, samples, targets})
        factors.insert(1 / (size * std::max(count, 1.0)));
    }
    return factors;
  }

  /// Gives each balance its residual. Returns a finding if all gradients share a wrong factor.
  std::optional<Finding> settle_factors() {
    Balance& top = balances_[0];
    Prediction ends;
    for (const std::size_t child : top.children)
      ends = ends.plus(balances_[child].outputs).plus(balances_[child].inputs, -1);
    const auto [losses, ranks_with_losses] = change_of_losses(in_);
    top.outputs = ranks_with_losses > 0 ? losses : ends;
    top.outputs.slack += ends.slack;
    top.outputs.noise += ends.noise;
    // Ranks that each hold the whole loss may each pass back all of its gradient, or a share.
    std::set<double> shares = legal_factors(0);
    for (const double share : std::set(shares)) shares.insert(1 / share);
    const double seen = ends.value / top.outputs.value;
    const double passed =
        std::abs((nearest(shares, seen) / seen) - 1) < kSharp ? nearest(shares, seen) : 1;

    const auto ratio = usual_ratio();
    const double estimate = ratio ? ratio->first * passed : top.weights.value / top.outputs.value;
    const RunInfo& info = run_.info();
    const bool clips = run_.find({.step = run_.step(), .role = Role::grad_norm}) != nullptr;
    const auto legal = legal_factors(ranks_with_losses);
    double factor = nearest(legal, estimate);
    const bool may_clip = info.takes_norms && !clips && estimate < *legal.rbegin();
    const bool is_free = info.defers_loss_reduction || may_clip;
    if (may_clip && ratio && std::abs((estimate / factor) - 1) > kSharp)
      notes_.push_back(Evidence{"clipped-by-hand", {{"factor", estimate}}});
    double doubt = 0;
    if (ratio && !is_free &&
        std::abs((estimate / factor) - 1) > std::max(ratio->second, clips ? kSharp : 0)) {
      // Without a mesh or deferred division, the plain mean is the likeliest intent.
      if (!(std::abs((estimate / factor) - 1) < kSharp))
        factor = 1.0 / std::max(ranks_with_losses, 1);
      return Finding{.phase = Phase::gradients,
                     .step = run_.step(),
                     .ranks = run_.ranks(),
                     .cause = Cause::scale,
                     .factor = estimate / factor,
                     .evidence = {Evidence{"scaled-derivative", {{"factor", estimate / factor}}}}};
    }
    if (ranks_with_losses > 1 && factor == 1 && !is_free)
      notes_.push_back(Evidence{"summed-losses", {{"ranks", ranks_with_losses}}});
    if (ratio && (is_free || clips)) std::tie(factor, doubt) = std::pair(estimate, ratio->second);
    top.is_complete = top.is_complete && (ratio || !is_free);
    for (Balance& balance : balances_) {
      const double own = &balance == &top ? factor : factor / passed;
      balance.residual = Prediction{}
                             .plus(balance.outputs, own)
                             .plus(balance.inputs, -own)
                             .plus(balance.weights, -1);
      balance.residual.slack += doubt * std::abs(balance.weights.value);
      // A delayed scale clamps the largest values, and the backward pass takes no notice.
      if (run_.uses_fp8()) balance.residual.slack += epsilon(DType::e4m3) * balance.residual.size;
    }
    // A kink inside a module shows in the gradients of its children.
    std::pair<double, std::string> noisiest;
    for (std::size_t i = balances_.size(); i-- > 0;) {
      noisiest = std::max(noisiest, {allow_for_noise(balances_[i]), balances_[i].module});
      Prediction& outer = balances_[balances_[i].parent].residual;
      outer.slack = std::max(outer.slack, balances_[i].residual.slack);
    }
    if (const auto& [error, module] = noisiest; error > 0) {
      notes_.push_back(Evidence{"noisy-derivative",
                                {{"step", run_.step()}, {"module", module}, {"error", error}}});
    }
    return std::nullopt;
  }

  /// Code that cancels digits does so in float64 too. Returns the test's new relative limit, if its
  /// measured round-off is what made it fail.
  static double allow_for_noise(Balance& balance) {
    Prediction& residual = balance.residual;
    if (!balance.fails() || std::abs(residual.value) > kNoises * residual.noise) return 0;
    // The effect of a wrong derivative shrinks with the nudge, and round-off does not.
    if (std::abs(residual.faint) < 4 * Run::kFaintNudge * std::abs(residual.value)) return 0;
    residual.slack = kNoises * residual.noise;
    return residual.slack / residual.size;
  }

  /// The innermost module that accounts for this one's residual. Modules also exchange tensors in
  /// ways that are not seen, but those cancel in the module around both.
  [[nodiscard]] std::size_t descend(std::size_t at) const {
    const Prediction& whole = balances_[at].residual;
    Prediction own = whole;
    std::optional<std::size_t> last;
    for (const std::size_t child : balances_[at].children) {
      if (!balances_[child].fails()) continue;
      const Prediction rest = whole.plus(balances_[child].residual, -1);
      if (std::abs(rest.value) <= rest.slack) return descend(child);
      own = own.plus(balances_[child].residual, -1);
      last = child;
    }
    if (last && std::abs(own.value) <= own.slack) return descend(*last);
    // An auxiliary loss upsets the balances around the module that it reads from.
    for (std::size_t inner = balances_.size(); inner-- > at + 1;) {
      const Prediction rest = whole.plus(balances_[inner].residual, -1);
      if (balances_[inner].fails() && std::abs(rest.value) <= rest.slack &&
          is_within(balances_[inner].module, balances_[at].module))
        return descend(inner);
    }
    return at;
  }

  /// A small error in one module may be lost in the round-off of the loss.
  [[nodiscard]] std::optional<std::size_t> small_fault() const {
    for (std::size_t at = balances_.size(); at-- > 1;) {
      const Balance& balance = balances_[at];
      const double off = std::abs(balance.residual.value);
      bool stands =
          balance.fails() && balance.children.empty() && off < kSharp * balance.residual.size;
      // A module may only hand its bias on, for another to add.
      for (const Tensor* gradient : stands ? balance.own_gradients : std::vector<const Tensor*>()) {
        const auto rest = balance.residual.plus(predict(in_, *gradient).value_or(Prediction{}));
        stands = stands && std::abs(rest.value) > rest.slack;
      }
      for (std::size_t outer = at; stands && outer != 0;) {
        const Balance& around = balances_[outer = balances_[outer].parent];
        stands = !around.is_complete || around.fails() || off < 4 * around.residual.slack;
      }
      if (stands) return at;
    }
    return std::nullopt;
  }

  /// If the weights fall into two groups with a factor between them, either may be the wrong one.
  [[nodiscard]] std::optional<Evidence> two_groups(const Balance& blamed) const {
    const auto factor_of = [](const Balance& balance) {
      return balance.weights.value / (balance.weights.value + balance.residual.value);
    };
    int alike = 0;
    const Balance* other = nullptr;
    for (const Balance& balance : balances_) {
      if (!balance.children.empty() || balance.weights.size == 0 || !balance.is_sharp()) continue;
      if (!balance.fails() && other == nullptr) other = &balance;
      if (balance.fails() && std::abs((factor_of(balance) / factor_of(blamed)) - 1) < kSharp)
        ++alike;
    }
    if (alike < 2 || other == nullptr) return std::nullopt;
    return Evidence{"two-factors",
                    {{"count", alike}, {"factor", factor_of(blamed)}, {"other", other->module}}};
  }

  [[nodiscard]] Finding blame(std::size_t at) const {
    const Balance& balance = balances_[at];
    const Prediction& residual = balance.residual;
    Finding finding{.module = balance.module,
                    .phase = Phase::backward,
                    .step = run_.step(),
                    .ranks = run_.ranks(),
                    .cause = Cause::wrong_derivative,
                    .subject = balance.module,
                    .excess = Excess{Statistic::error, std::abs(residual.value) / residual.size,
                                     residual.slack / residual.size}};
    // If its inputs did not move, or have no gradient, only its weights' gradients were tested.
    auto moved = balance.own_gradients;
    std::erase_if(moved, [&](const Tensor* gradient) {
      return predict(in_, *gradient).value_or(Prediction{}).size == 0;
    });
    const bool of_weights =
        at > 0 && balance.children.empty() && balance.inputs.size == 0 && !moved.empty();
    std::vector<std::string> names;
    for (const Tensor* gradient : moved) names.push_back(parameter_name(gradient->id));
    if (of_weights) {
      finding.phase = Phase::gradients;
      finding.tensor = moved.front()->id;
      if (moved.size() == 1) finding.subject = names.front();
    }
    finding.evidence = {
        at == 0
            ? Evidence{"wrong-loss-gradient"}
            : Evidence{"wrong-derivative",
                       {{"inputs", !of_weights}, {"module", balance.module}, {"weights", names}}}};
    if (const auto groups = two_groups(balance)) finding.evidence.push_back(*groups);
    if (!in_.is_first_step) finding.evidence.push_back(Evidence{"later-step"});
    return finding;
  }

  const CheckInput& in_;
  const RunGraph& run_;
  std::vector<Balance> balances_;
  std::map<std::string, std::size_t> index_;
  std::vector<Evidence> notes_;
};

}  // namespace

CheckResult check_derivative(const CheckInput& in, Turn turn) {
  if (turn != Turn::derivative) return {};
  const RunGraph& run = in.candidate;
  const auto has = [&](const char* key) { return !run.files().back().header().fact(key).empty(); };
  const bool clips_apart = run.find({.step = run.step(), .call = 1, .role = Role::grad_norm});
  if (has("steps_between_losses") || has("clips_values") || clips_apart) {
    return {.notes = {Evidence{"no-derivative", {{"turns", has("steps_between_losses")}}}}};
  }
  return DerivativeCheck(in).run();
}

}  // namespace ttrace
