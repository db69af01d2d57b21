#pragma once

#include <filesystem>
#include <optional>
#include <set>
#include <string>
#include <string_view>

#include "ttrace/dtype.h"

namespace ttrace {

/// The half-open range of `trace` blocks to record, counted from 0 in each process.
struct Steps {
  int begin = 0;
  int end = 2;

  [[nodiscard]] bool contains(int step) const { return begin <= step && step < end; }
};

/// Reads "A:B", ":B" or "A". Throws `Error`.
[[nodiscard]] Steps parse_steps(std::string_view text);

/// Noise to multiply into every module's outputs and their gradients.
struct Jitter {
  std::uint64_t seed = 0;
  /// The noise is at least this dtype's epsilon, even for a tensor of a more precise dtype.
  DType dtype = DType::f64;
};

/// Which of a job's tensors are replaced by the reference's while it runs.
enum class Substitution : std::uint8_t {
  none,
  routing,      ///< The results of top-k ops, such as a router's.
  activations,  ///< Those, every module's inputs and outputs and their gradients, and
                ///< after step 0 the weights, buffers and optimizer state that a step starts from.
};

/// A vocabulary that is padded further than the other run's. The extra logits are masked.
struct Padding {
  std::int64_t size = 0;
  std::int64_t kept = 0;
};

/// A step that would take more than this whole, on all ranks together, counts as large.
inline constexpr std::int64_t kLargeStepBytes = 1'000'000'000;

/// Whether a job stores sketches in place of its tensors.
enum class Sketching : std::uint8_t { as_scripted, never, if_large, always };

/// What the launcher asks of a job. It lies in the trace's folder as `run.json`.
struct Run {
  std::string id;
  std::string command;
  Steps steps;
  std::optional<Jitter> jitter;
  /// The reference whose starting weights the folder's plan holds, if the job is to load them.
  std::string weights_from;

  Substitution substitution = Substitution::none;
  bool without_dropout = false;
  std::set<std::string> ops;  ///< The modules whose own ops are to be recorded.
  bool stops = false;         ///< The job is to end with its last traced block, altered or not.
  bool exact = false;         ///< It is to compute on float64 twins.
  Sketching sketching = Sketching::as_scripted;
  std::set<std::string> whole;  ///< Names or patterns of the modules that are never sketched.
  bool keeps_weights = false;   ///< Nor are the weights of step 0, so that others can load them.
  std::optional<Padding> masked_padding;
  std::optional<double> max_loss_scale;  ///< A dynamic loss scale is to start no higher.
  /// The job is to end after so many steps, not counting those at a learning rate of 0. Once it
  /// has, the launcher replaces this with the steps that it took.
  std::optional<int> learning_steps;
  bool saves_checkpoints =
      false;                  ///< Although it stops early, since a candidate may resume from one.
  bool forward_only = false;  ///< The job trains nothing, and all its calls are one step.
  /// Compiled modules that are to run eagerly, with each of their layers compiled apart.
  std::set<std::string> split_compiled;
  bool audits =
      false;  ///< In exact mode: it is to record its losses, and the digits that ops lose.
  /// Patterns of the parameters that are to start a little off, for a finite difference.
  std::set<std::string> nudged;
  bool nudges_faintly = false;  ///< By `kFaintNudge` times as much, which shows mostly round-off.

  static constexpr double kFaintNudge = 0x1p-14;

  /// An altered job must end with its last traced block, before it can save a checkpoint.
  [[nodiscard]] bool altered() const {
    return jitter || !weights_from.empty() || substitution != Substitution::none ||
           without_dropout || masked_padding || exact || !nudged.empty();
  }
};

inline constexpr std::string_view kRunFile = "run.json";
inline constexpr std::string_view kPlanFile = "plan.h5";
/// The subfolder whose files hold the substitutes for each step and rank.
inline constexpr std::string_view kSubstitutesFolder = "substitutes";
inline constexpr std::string_view kCalibrationFile = "calibration.json";
inline constexpr std::string_view kIsolatedCalibrationFile = "calibration-isolated.json";

[[nodiscard]] std::string new_run_id();
void write_run(const std::filesystem::path& folder, const Run& run);
/// Nothing if the folder has no `run.json`, as when a script names the folder itself.
[[nodiscard]] std::optional<Run> read_run(const std::filesystem::path& folder);

/// Replaces a small file atomically. Throws `Error`.
void write_text(const std::filesystem::path& path, std::string_view text);
[[nodiscard]] std::string read_text(const std::filesystem::path& path);

}  // namespace ttrace
