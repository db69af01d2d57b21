#pragma once

#include <array>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "ttrace/conversion.h"
#include "ttrace/error.h"
#include "ttrace/error_model.h"
#include "ttrace/evidence.h"
#include "ttrace/leak.h"
#include "ttrace/lost_digits.h"

namespace ttrace {

/// The values are the exit statuses.
enum class Verdict : std::uint8_t { match = 0, diverged = 1, incomparable = 2 };

enum class Phase : std::uint8_t { setup, forward, backward, gradients, optimizer };

enum class Cause : std::uint8_t {
  missing_reduction,
  extra_reduction,
  scale,
  replicas_disagree,
  permuted,
  localized,
  stale,
  zeros,
  never_ran,
  recompute_differs,
  low_precision,
  non_finite,
  unmasked_padding,
  shared_mask,
  offset,
  hyperparameter,
  update_rule,
  initialization,
  repeated_shard,
  undeclared_shard,
  untied,
  tied,
  structure,
  samples,
  dropout,
  routing,
  not_restored,
  wrong_derivative,
  unexplained,
};

/// The members of `Statistics` that a tolerance bounds.
enum class Statistic : std::uint8_t { error, gain, row };

/// The ways in which the candidate can widen a tolerance.
enum class Allowance : std::uint8_t { dtype, ranks, drift, inherited_error, kinks };

/// The public names, in the order of the enumerators.
inline constexpr std::array kStatisticNames = {"error", "gain", "row"};
inline constexpr std::array kVerdictNames = {"match", "diverged", "incomparable"};
inline constexpr std::array kPhaseNames = {"setup", "forward", "backward", "gradients",
                                           "optimizer"};
inline constexpr std::array kCauseNames = {"missing-reduction",
                                           "extra-reduction",
                                           "scale",
                                           "replicas-disagree",
                                           "permuted",
                                           "localized",
                                           "stale",
                                           "zeros",
                                           "never-ran",
                                           "recompute-differs",
                                           "low-precision",
                                           "non-finite",
                                           "unmasked-padding",
                                           "shared-mask",
                                           "offset",
                                           "hyperparameter",
                                           "update-rule",
                                           "initialization",
                                           "repeated-shard",
                                           "undeclared-shard",
                                           "untied",
                                           "tied",
                                           "structure",
                                           "samples",
                                           "dropout",
                                           "routing",
                                           "not-restored",
                                           "wrong-derivative",
                                           "unexplained"};
inline constexpr std::array kAllowanceNames = {"dtype", "ranks", "drift", "inherited-error",
                                               "kinks"};

inline std::string_view to_string(Statistic s) { return kStatisticNames.at(static_cast<int>(s)); }
inline std::string_view to_string(Allowance a) { return kAllowanceNames.at(static_cast<int>(a)); }
inline std::string_view to_string(Verdict v) { return kVerdictNames.at(static_cast<int>(v)); }
inline std::string_view to_string(Phase phase) { return kPhaseNames.at(static_cast<int>(phase)); }
inline std::string_view to_string(Cause cause) { return kCauseNames.at(static_cast<int>(cause)); }

/// The first op of a blamed module whose inputs the reference has, and whose result it has not.
struct Operation {
  std::string name;
  std::string line;                      ///< "file:line" of the innermost code outside torch.
  std::vector<std::string> collectives;  ///< All that the module's own code made in that pass.
};

/// Where in a tensor the error lies. The tensor is laid flat, and a cell covers a block of it.
struct HeatMap {
  struct Cell {
    /// The RMS difference here over the RMS of the whole reference, for the worst replica.
    /// Infinite where one run alone is not finite, and NaN where nothing was compared.
    double error = 0;
    int shard = -1;  ///< An index into `shards`; -1 if none or several lie here.
  };

  std::string shape;  ///< Of the tensor in one microbatch of the reference.
  std::string rows;   ///< What runs along each side, such as "dim 1, then dim 0".
  std::string columns;
  /// Cell i covers [edges[i], edges[i + 1]). Shards end at edges, unless they are too many.
  std::vector<std::int64_t> row_edges;
  std::vector<std::int64_t> column_edges;
  std::vector<Cell> cells;          ///< Row by row.
  std::vector<std::string> shards;  ///< Who holds each, as in "ranks 0 and 2".
};

/// A statistic that is past its tolerance.
struct Excess {
  Statistic statistic = Statistic::error;
  double value = 0;
  double threshold = 0;
};

/// One root cause.
struct Finding {
  std::string module;
  Phase phase = Phase::setup;
  int step = 0;
  std::vector<int> ranks;
  Cause cause = Cause::unexplained;
  std::string subject;  ///< What the headline names: the module, or one of its parameters.
  std::optional<TensorId> tensor;  ///< The first tensor that shows it.
  int tensors = 1;                 ///< How many show the same, not counting those downstream.
  std::optional<Excess> excess;  ///< Unset if nothing was measured, as for a module that never ran.
  std::optional<double> factor;
  std::vector<Evidence> evidence;  ///< The first one decides the explanation.
  std::string waiver;              ///< The user's reason, if the finding is waived.
  std::optional<Operation> operation;
  std::optional<HeatMap> heat_map;  ///< Of `tensor`, if it was measured against the reference.
};

/// A tensor of the reference that was not compared.
struct Skip {
  TensorId id;
  Evidence reason;
  bool excused = false;  ///< Whether the verdict can be a match all the same.
};

/// A tensor of the reference that was compared.
struct ComparedTensor {
  TensorId id;
  Phase phase = Phase::setup;
  bool matches = false;
  Statistics statistics;
  Tolerance tolerance;
  std::string layout;  ///< The candidate's, each part with its source.
  /// For an update that follows its optimizer's formula: the relative error that would have shown.
  std::optional<double> formula_bound;
};

/// How much an allowance widened the tolerances of the tensors that matched.
struct AllowanceUse {
  std::int64_t tensors = 0;
  double factor = 1;  ///< The largest.
};

/// The median bounds on a phase's tensors, in the step where they are widest.
struct PhaseSensitivity {
  Phase phase = Phase::forward;
  int step = 0;
  double error = 0;
  double scale = 0;
};

/// How small a fault a match rules out.
struct Sensitivity {
  double error = 0;  ///< The largest among the activations and gradients that are not noisy.
  double scale = 0;
  double typical_error = 0;  ///< The median among the same.
  double typical_scale = 0;
  std::vector<TensorId> noisy;  ///< Round-off could hide a doubling of these.
  double update_error = 0;      ///< The median that was measured, in the step where it is largest.
  std::vector<PhaseSensitivity> phases;  ///< Those that the traces have, in order.
};

/// How the two runs' log-probabilities of each next token differ, with d = candidate - reference.
struct LogProbabilities {
  std::int64_t tokens = 0;
  double mean = 0;     ///< Of |d|.
  double largest = 0;  ///< Likewise.
  double kl = 0;       ///< The mean of exp(-d) - 1 + d, which estimates KL(candidate, reference).
};

/// What must hold within one run, whatever a reference would say.
enum class Invariant : std::uint8_t {
  replicas,
  shards,
  samples,
  training,
  zero_gradients,
  gradient_norm,
  update_formula,
  carried_weights,
  recomputation,
  dropout,
  range,
  derivative,
};

inline constexpr std::array kInvariantNames = {"replicas",       "shards",          "samples",
                                               "training",       "zero-gradients",  "gradient-norm",
                                               "update-formula", "carried-weights", "recomputation",
                                               "dropout",        "range",           "derivative"};
inline std::string_view to_string(Invariant i) { return kInvariantNames.at(static_cast<int>(i)); }

/// What an audit has beside its findings. Its verdict `match` only says that no invariant broke.
struct Audit {
  int steps = 0;
  /// On how many tensors or parameters each invariant was tested, and whether it held.
  std::map<Invariant, std::int64_t> tested;
  std::set<Invariant> broken;
  /// With twins: the ops that lose digits, the worst first, each with its module's depth.
  std::vector<std::pair<LostDigits, int>> lost_digits;
  bool has_ranking = false;
  int depth = 0;  ///< Of the model, in calls of leaf modules.
};

/// What another recording could do about a report.
enum class Remedy : std::uint8_t {
  none,
  load_weights,
  turn_off_dropout,
  replay_routing,
  isolate,        ///< The bounds are wide. A match may have this remedy too.
  isolate_again,  ///< An isolated run let an error through, whose layout is known by now.
};

/// The whole outcome of a comparison, as a value that `report/` renders.
struct Report {
  Verdict verdict = Verdict::incomparable;
  std::vector<Finding> findings;  ///< Earliest first.
  std::vector<Finding> waived;
  /// Why the verdict is `incomparable`: an `Error`, or what the comparison saw.
  std::optional<std::variant<Problem, Evidence>> problem;
  Remedy remedy = Remedy::none;
  /// Padding that will be a finding once that remedy has been applied.
  std::vector<Finding> foreseen;
  std::vector<ComparedTensor> compared;
  std::vector<Skip> skipped;
  Sensitivity sensitivity;
  std::map<Allowance, AllowanceUse> allowances;
  /// The coarsest dtype that the thresholds allow for. It decides which bounds count as wide.
  DType dtype = DType::f64;
  int calibration_runs = 0;  ///< 0 if the thresholds are a priori.
  bool tight = false;        ///< As `CompareOptions::tight`.
  bool isolated = false;
  bool sketched = false;  ///< Some tensors were compared through their sketches.
  bool exact = false;     ///< Both runs computed on float64 twins.
  std::set<Leak> reference_leaks;
  std::set<Leak> candidate_leaks;
  /// For a port: how its weights are made of the reference's. A star stands for a layer's number.
  std::vector<Conversion> mapping;
  std::optional<LogProbabilities> log_probabilities;  ///< Of a language model, forward only.
  int step_offset = 0;             ///< A resumed candidate's step 0 is this step of the reference.
  std::set<std::string> compiled;  ///< The candidate's modules that were seen only from outside.
  /// Whether the candidate could be given the reference's tensors, module by module.
  bool can_substitute = true;
  std::optional<Audit> audit;  ///< Set if one run was audited, with no reference.
  int audited_masks = 0;
  std::vector<Evidence> notes;  ///< A report shows equal ones once.
};

}  // namespace ttrace
