#pragma once

#include <filesystem>

#include "ttrace/calibration.h"
#include "ttrace/communicator.h"
#include "ttrace/report.h"
#include "ttrace/rules.h"
#include "ttrace/run.h"

namespace ttrace {

struct CompareOptions {
  Rules rules;
  std::optional<Steps> steps;  ///< All of the reference's, if unset.
  double false_alarm_rate = kDefaultFalseAlarmRate;
  /// Another trace of the reference's command that has the blamed modules' ops, if it has not.
  std::optional<std::filesystem::path> reference_ops;
  int threads = 0;  ///< 0 for as many as there are cores, up to 16.
  /// The processes that share the work. All get the report, but only the first its heat maps.
  Communicator* communicator = nullptr;
  /// Without a calibration, uses the tightest thresholds that one might give. A correct run may
  /// fail these, but one that passes them needs no calibration.
  bool tight = false;
  /// The reference's step that the candidate's step 0 is. If unset, a resumed run is recognized.
  std::optional<int> step_offset;
};

/// Checks a candidate's trace against a reference's. Bad input gives the verdict `incomparable`.
[[nodiscard]] Report compare(const std::filesystem::path& reference,
                             const std::filesystem::path& candidate,
                             const CompareOptions& options = {});

/// What the staged check must know of a trace to plan the next run.
struct Traits {
  DType dtype = DType::f32;             ///< The coarsest of its forward pass.
  DType prevailing_dtype = DType::f32;  ///< Of the model as a whole.
  bool has_dropout = false;
  bool has_topk = false;
  bool may_hide_dropout = false;  ///< In a kernel that shows no mask.
  std::set<std::string> modules;
  std::optional<double> loss_scale;
  bool has_sketches = false;
  bool has_whole_weights = true;
  std::set<std::string> owners;  ///< The modules that have weights, called or not.
  std::int64_t whole_bytes = 0;  ///< Of a step without sketches, with equal tensors counted apart.
};

/// Throws `Error`.
[[nodiscard]] Traits traits_of(const std::filesystem::path& trace);

/// Whether a dynamic loss scale was too high for one of the trace's steps. Throws `Error`.
[[nodiscard]] bool overflows(const std::filesystem::path& trace);

/// Checks a candidate with dropout on: replicas draw the same masks, shards different ones, a
/// recomputation those of its first pass, and all at the reference's rates. Adds what it finds.
/// Throws `Error`.
void audit_dropout(Report& report, const std::filesystem::path& reference,
                   const std::filesystem::path& candidate, const CompareOptions& options);

/// Adds how far a jittered run strayed from its reference. Throws `Error`, as when the command
/// does not repeat itself.
void calibrate(Calibration& calibration, const std::filesystem::path& reference,
               const std::filesystem::path& jittered);

/// Writes the plan by which a run loads the reference's starting weights. Throws `Error`.
void plan_weights(const std::filesystem::path& reference, const Rules& rules,
                  const std::filesystem::path& plan);

/// Writes the reference's tensors into `folder`, sharded as in `earlier`, a trace of the job that
/// is to take them. Throws `Error`.
void plan_substitutes(const std::filesystem::path& reference, const std::filesystem::path& earlier,
                      const Rules& rules, Substitution what, const std::filesystem::path& folder);

}  // namespace ttrace
