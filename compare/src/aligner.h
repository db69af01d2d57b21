#pragma once

#include <functional>

#include "batching.h"
#include "guesses.h"
#include "routing.h"
#include "ttrace/calibration.h"

namespace ttrace {

/// All that is not declared about where a tensor's shards lie in both runs.
struct Hypothesis {
  Guess reference;
  Guess candidate;
  Batching batching;
};

/// Two tensors that should be the same, and how to tell.
struct Question {
  const Tensor* reference = nullptr;
  const Tensor* candidate = nullptr;
  MeasureOptions options;
  std::function<Tolerance(const Statistics&)> limits;
  const RowMap* rows = nullptr;  ///< For the tensors of an expert.
  /// Whether the two may differ in the size of one dim, beyond the paddings that are known.
  bool may_be_padded = false;
  /// How far the candidate's replicas may be from each other, if less than `limits` allows.
  std::optional<double> replica_limit;
};

struct Fit {
  Hypothesis hypothesis;
  Alignment alignment;
  std::vector<Copy> copies;  ///< The worst first.
  Tolerance limits;
  double excess = 0;

  [[nodiscard]] bool passes() const { return excess <= 1; }
  [[nodiscard]] const Statistics& statistics() const { return copies.front().statistics; }
};

[[nodiscard]] Fit judge(const Question& question, Hypothesis hypothesis, Alignment alignment);

enum class Search : std::uint8_t {
  thorough,
  /// For tensors downstream of a fault, which no layout will fit.
  quick,
  /// Takes what fitted this kind of tensor before, or else the closest. For a plan.
  layout,
  /// Tries only what a few rows bear out. For two tensors that may be unrelated.
  likely,
  /// Accepts none, and so finds the closest. For a tensor whose scale is not yet known.
  closest,
  /// Also tries the sums and means that a correct run cannot have, to name a cause.
  diagnosis,
};

/// Finds out where shards lie by trying the layouts that their shapes allow.
class Aligner {
 public:
  Aligner(const SampleMap& samples, const Rules& rules) : samples_(samples), rules_(rules) {}

  /// Nothing if the shapes rule the hypothesis out.
  [[nodiscard]] std::optional<Alignment> align(const Question& question,
                                               const Hypothesis& hypothesis) const;
  /// The same, measured and judged.
  [[nodiscard]] std::optional<Fit> test(const Question& question,
                                        const Hypothesis& hypothesis) const;
  /// A hypothesis that passes, or else the one that comes closest but for a scale factor.
  [[nodiscard]] std::optional<Fit> search(const Question& question, Search mode);

  /// Lets activations differ in the way that a parameter does.
  void allow_padding(std::int64_t reference, std::int64_t candidate) {
    paddings_.emplace(reference, candidate);
  }

  [[nodiscard]] bool differ_by_padding(const Shape& reference, const Shape& candidate) const;

  void learn_from(const Aligner& earlier) {
    paddings_ = earlier.paddings_;
    remembered_ = earlier.remembered_;
    confirmed_ = earlier.confirmed_;
  }

  /// Whether each cut of the guess has fitted some other activation.
  [[nodiscard]] bool is_familiar(const Guess& guess) const;

  /// The candidate's layout in words, with where each part comes from.
  [[nodiscard]] std::string describe(const Question& question, const Hypothesis& hypothesis) const;

 private:
  using Groups = std::vector<std::vector<Shard>>;

  [[nodiscard]] Groups group(const Question& question, bool of_reference) const;
  [[nodiscard]] std::optional<Alignment> pair(const Question& question, const Batching& batching,
                                              std::vector<Assembly> reference,
                                              std::vector<Assembly> candidate) const;

  [[nodiscard]] std::vector<Hypothesis> hypotheses(const Question& question, Search mode) const;
  /// How a few rows differ under a hypothesis: the error, and the angle.
  [[nodiscard]] std::optional<std::pair<double, double>> probe(const Question& question,
                                                               const Hypothesis& hypothesis) const;

  [[nodiscard]] bool is_likelier(const Fit& fit, const Fit& other) const;

  const SampleMap& samples_;
  const Rules& rules_;
  Paddings paddings_;
  /// What last fitted each kind of tensor. Layers repeat, so it is tried first.
  std::map<std::string, Hypothesis> remembered_;
  std::set<Guess::Factor> confirmed_;
};

}  // namespace ttrace
