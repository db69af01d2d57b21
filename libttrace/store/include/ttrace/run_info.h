#pragma once

#include <map>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "ttrace/leak.h"
#include "ttrace/lost_digits.h"
#include "ttrace/trace_file.h"

namespace ttrace {

/// The kinds of names that a framework's adapter gives a role.
enum class NameOf : std::uint8_t { axis, module, type, weight, buffer, state, input };

/// What a name stands for. docs/reference/format.md says which kind of name can have which role.
enum class NameRole : std::uint8_t {
  none,
  data,
  tensor,
  context,
  expert,
  pipeline,
  dropout,
  weight,
  bias,
  scale,
  first_moment,
  second_moment,
  momentum,
  labels,
  attention_mask,
  positions,
  statistic,
};

[[nodiscard]] std::string_view to_string(NameRole role);

/// Why a block's gradients may still be each rank's own.
enum class PendingSync : std::uint8_t {
  none,
  unstepped,  ///< The block's optimizer did not step in it.
  declared,   ///< The framework was told not to reduce them, as under `no_sync`.
};

/// The `facts` tables of a step's files, typed. Where ranks differ, the first one counts.
class RunInfo {
 public:
  explicit RunInfo(std::span<const TraceFile> files);

  [[nodiscard]] NameRole role_of(NameOf kind, const std::string& name) const;
  /// Whether the module is an expert, or lies inside one.
  [[nodiscard]] bool is_expert(std::string module) const;
  /// The keys under which the optimizers keep a moment.
  [[nodiscard]] std::vector<std::string> state_keys(NameRole moment) const;

  std::string command;
  std::map<std::string, std::string> versions;
  std::string batch_axis;  ///< Its ranks get different samples. Empty if none is declared.
  std::map<std::string, std::string> aliases;  ///< For a tied weight: the name it is stored under.
  /// Each capture pattern by its option, `include` or `exclude`, and whether it matched anything.
  std::map<std::pair<std::string, std::string>, bool> patterns;
  int outside_parameters = 0;  ///< Tensors that are trained, and are no parameters of the model.

  /// For a parameter that is not flagged as sharded: the axis along which its framework takes it
  /// for a replica.
  std::map<std::string, std::string> replica_axes;
  /// Whether the step has the optimizers' settings and the final values. Format 1 has neither.
  bool has_settings = false;
  bool has_start_state = false;  ///< Whatever state the optimizers had before this step is stored.
  bool takes_norms = false;      ///< The script's own code may have clipped the gradients.
  bool draws_outside_model = false;  ///< As an optimizer with stochastic rounding does.
  PendingSync pending_sync = PendingSync::none;
  /// Modules that computed with a cast of a weight's earlier values.
  std::set<std::string> stale_casts;

  /// Whether the next three are on record.
  bool knows_training = false;
  /// The parameters that need no gradient, each with whether an optimizer holds it all the same.
  std::map<std::string, bool> frozen;
  std::set<std::string> stepped_twice;  ///< By two optimizers, or listed twice in one.
  /// Parameters whose gradient the backward pass added to the one that the block before had left.
  std::set<std::string> kept_gradients;
  bool has_standard_optimizer = false;  ///< Each is Adam, AdamW or SGD, by its name.
  std::vector<LostDigits> lost_digits;  ///< Of all ranks.

  /// Modules that ran compiled, or as a CUDA graph, so that nothing inside them was seen.
  std::set<std::string> compiled;
  std::set<std::string> cuda_graphs;
  /// By module: why its compiled code did not run. docs/reference/format.md lists the reasons.
  std::map<std::string, std::string> uncompiled;

  bool exact = false;    ///< The values are float64 twins.
  std::set<Leak> leaks;  ///< Of all ranks, in this step or before it.

  std::optional<double> loss_scale;      ///< What the parameters' gradients still carry.
  std::optional<double> backward_scale;  ///< What the loss was multiplied by.
  /// Set if the loss scale is dynamic: what the job itself would have started it at.
  std::optional<double> first_loss_scale;
  bool defers_loss_reduction = false;  ///< It divides by the token count after the backward pass.
  bool reduces_in_16_bits = false;
  bool reduces_in_fp32 = false;
  std::set<DType> matmul_dtypes;      ///< Under autocast or TF32.
  bool has_partial_autocast = false;  ///< Most modules with weights ran outside it.
  std::optional<DType> backward_dtype;
  std::set<DType> casts;  ///< What some module casts a tensor down to.
  std::set<DType> backward_casts;
  std::optional<double> fp8_calls;  ///< How many of one rank's calls cast to FP8.

  std::set<std::string> kinks;  ///< Modules with an op whose gradient jumps, such as a ReLU.
  /// Those among them whose jumps stay in one element. A maximum moves its gradient to another.
  std::set<std::string> elementwise_kinks;
  /// By module: how many terms of its parameters' gradients a kernel adds up in 16 bits.
  std::map<std::string, double> coarse_sums;
  bool has_dropout = false;
  bool has_topk = false;
  std::map<std::string, double> fused_dropout_rates;  ///< By module.
  /// By the framework's own names: the settings that decide which samples a step gets.
  std::map<std::string, std::string> data_settings;
  std::string padding_flag;  ///< The framework's own flags, for advice in a report.
  std::string dropout_flags;

 private:
  void read_fact(const std::string& key, const std::string& value);

  bool has_roles_ = false;
  std::map<NameOf, std::map<std::string, NameRole>> roles_;
};

/// What an optimizer used for one parameter in one step. docs/reference/format.md lists the keys.
struct OptimizerSettings {
  /// Takes the text that `settings_text` gives.
  explicit OptimizerSettings(const std::string& text);

  [[nodiscard]] std::optional<double> find(const std::string& key) const {
    const auto found = numbers.find(key);
    return found == numbers.end() ? std::nullopt : std::optional(found->second);
  }

  std::map<std::string, double> numbers;
  std::map<std::string, DType> dtypes;  ///< Of the state that is not stored, such as a step count.
};

/// The settings under which a rank updated a parameter. Empty if they are not on record.
[[nodiscard]] std::string settings_text(const Header& header, const TensorId& update);

/// The numbers on which a rank called `backward`, in order. Only an audit records them.
[[nodiscard]] std::vector<double> recorded_losses(const Header& header);

/// The pipeline stage that the framework declares for one of a rank's chunks.
[[nodiscard]] std::optional<long> declared_stage(const Header& header, int chunk);

/// A rank's capture level and patterns, as text to compare and to show.
[[nodiscard]] std::string capture_selection(const Header& header);

}  // namespace ttrace
