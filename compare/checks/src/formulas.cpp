// The common optimizers' steps, with a worst-case bound on their rounding in each element.

#include "formulas.h"

#include <Eigen/Core>
#include <algorithm>
#include <cmath>

#include "ttrace/difference.h"
#include "ttrace/mapping.h"

namespace ttrace {
namespace {

constexpr std::int64_t kFormulaBlock = 512;
using Block = Eigen::Array<double, Eigen::Dynamic, 1, Eigen::ColMajor, kFormulaBlock>;

/// Kernels take their coefficients, such as 1 - beta, in FP32.
constexpr double kCoefficient = 0x1p-23;

double coarsest_step(std::initializer_list<const Shard*> shards) {
  double step = 0;
  for (const Shard* shard : shards)
    step = std::max(step, shard != nullptr ? epsilon(shard->record->rounded_to()) : 0);
  return step;
}

/// Below this, a value loses digits or is flushed to zero.
double underflow(const Shard& shard) {
  const DType dtype = shard.record->rounded_to();
  return dtype == DType::f16 ? smallest_subnormal(dtype)
                             : std::exp2(dtype_info(dtype).min_exponent);
}

/// The expected values of some elements, and how far off each may be.
struct Expected {
  Block values;
  Block slack;
};

class BlockOfStep {
 public:
  BlockOfStep(const OptimizerSettings& settings, const StepShards& shards, Slice range,
              FormulaFit& fit)
      : settings_(settings), shards_(shards), range_(range), fit_(fit) {}

  void follow_adam(bool decoupled) {
    const double beta1 = setting("beta1");
    const double beta2 = setting("beta2");
    const Expected g = gradient(decoupled ? 0 : decay_);
    const Block first = moment(0, beta1, 1 - beta1, g);
    const Block second = moment(1, beta2, 1 - beta2,
                                {g.values.square(), g.slack * ((2 * g.values.abs()) + g.slack)});
    const bool corrects = setting("bias_correction", 1) != 0;
    const double first_bias = corrects ? 1 - std::pow(beta1, setting("step")) : 1;
    const double second_bias = corrects ? 1 - std::pow(beta2, setting("step")) : 1;
    const Block step =
        (-lr_ / first_bias) * first / ((second / second_bias).sqrt() + setting("eps"));
    // The decay may come before the step or after it.
    const double relative =
        (4 * coarsest_step({shards_.master, shards_.moments[0], shards_.moments[1],
                            shards_.moments[1] == nullptr ? shards_.gradient : nullptr})) +
        (kCoefficient * ((1 / first_bias) + (1 / second_bias))) + std::abs(lr_ * decay_);
    judge_update({step - ((decoupled ? lr_ * decay_ : 0) * before_), relative * step.abs()});
  }

  void follow_sgd() {
    const double momentum = setting("momentum");
    const Expected g = gradient(decay_);
    Expected direction = g;
    if (momentum != 0) {
      const double share = shards_.is_first_update ? 1 : 1 - setting("dampening");
      const Block buffer = moment(0, momentum, share, g);
      direction.values = setting("nesterov") != 0 ? Block(g.values + (momentum * buffer)) : buffer;
      direction.slack += 2 * coarsest_step({shards_.master, shards_.moments[0]}) * buffer.abs();
    }
    judge_update({-lr_ * direction.values, std::abs(lr_) * direction.slack});
  }

 private:
  [[nodiscard]] double setting(const char* key, double otherwise = 0) const {
    return settings_.find(key).value_or(otherwise);
  }

  /// Zeros for a null shard.
  [[nodiscard]] Block read(const Shard* shard) const {
    if (shard == nullptr) return Block::Zero(range_.size());
    Block block(range_.size());
    announce_read(range_.size() * static_cast<std::int64_t>(size_of(shard->record->dtype)));
    widen(shard->local_values().at(range_.begin),
          {block.data(), static_cast<std::size_t>(block.size())});
    return block;
  }

  /// As the optimizer uses it: unscaled, clipped, and with a decay that is not decoupled.
  [[nodiscard]] Expected gradient(double decay) const {
    const Block own =
        read(shards_.gradient) * (setting("maximize") != 0 ? -1 : 1) * shards_.gradient_factor;
    const double step = std::max(coarsest_step({shards_.gradient, shards_.master}), kCoefficient);
    return {own + (decay * before_), 3 * step * (own.abs() + (decay * before_).abs())};
  }

  /// Checks a moment if what it began with is known, and returns the values that the update used.
  Block moment(std::size_t which, double kept, double added, const Expected& term) {
    const Shard* stored = shards_.moments.at(which);
    const Block earlier = read(shards_.earlier_moments.at(which));
    Block expected = (kept * earlier) + (added * term.values);
    if (stored == nullptr) return expected;
    Block actual = read(stored);
    if (shards_.gradient != nullptr &&
        (shards_.is_first_update || shards_.earlier_moments.at(which) != nullptr)) {
      const double step = 2 * coarsest_step({stored});
      const Block slack = (step + (2 * kCoefficient)) * earlier.abs() +
                          ((step * added) + (2 * kCoefficient)) * term.values.abs() +
                          (added * term.slack) + underflow(*stored);
      fit_.misfits.at(which) += static_cast<double>(((actual - expected).abs() > slack).count());
    }
    return actual;
  }

  /// The weight is rounded up to twice, or once at random.
  void judge_update(const Expected& expected) {
    const Block slack = expected.slack + underflow(*shards_.master) +
                        1.5 * coarsest_step({shards_.master}) * before_.abs().max(after_.abs());
    fit_.misfits[2] += static_cast<double>(((update_ - expected.values).abs() > slack).count());
    fit_.count += static_cast<double>(range_.size());
    fit_.bound = std::min(fit_.bound,
                          1 / (expected.values.abs() / slack).maxCoeff<Eigen::PropagateNumbers>());
  }

  const OptimizerSettings& settings_;
  const StepShards& shards_;
  Slice range_;
  FormulaFit& fit_;
  double lr_ = setting("lr");
  double decay_ = setting("weight_decay");
  Block update_ = read(shards_.update);
  Block after_ = read(shards_.master);
  Block before_ = after_ - update_;
};

}  // namespace

std::vector<FormulaKind> possible_formulas(const OptimizerSettings& settings) {
  if (!settings.find("lr")) return {};
  if (!settings.find("beta2")) return {FormulaKind::sgd};
  if (!settings.find("beta1") || !settings.find("eps") || !settings.find("step")) return {};
  if (settings.find("decoupled_weight_decay") == 0) return {FormulaKind::adam, FormulaKind::adamw};
  return {FormulaKind::adamw, FormulaKind::adam};
}

bool can_follow(FormulaKind kind, const OptimizerSettings& settings, const StepShards& shards) {
  const bool from_gradient = shards.gradient != nullptr && shards.is_first_update;
  if (kind == FormulaKind::sgd) {
    return shards.gradient != nullptr && (settings.find("momentum").value_or(0) == 0 ||
                                          shards.moments[0] != nullptr || from_gradient);
  }
  // A decay that is added to the gradient can cancel it, and then only the stored moments will do.
  return (shards.moments[0] != nullptr && shards.moments[1] != nullptr) ||
         (from_gradient && (kind == FormulaKind::adamw || settings.find("weight_decay") == 0));
}

FormulaFit fit_formula(FormulaKind kind, const OptimizerSettings& settings,
                       const StepShards& shards, Slice range) {
  FormulaFit fit;
  for (auto at = range.begin; at < range.end; at += kFormulaBlock) {
    BlockOfStep block(settings, shards, {at, std::min(at + kFormulaBlock, range.end)}, fit);
    if (kind == FormulaKind::sgd) {
      block.follow_sgd();
    } else {
      block.follow_adam(kind == FormulaKind::adamw);
    }
  }
  return fit;
}

}  // namespace ttrace
