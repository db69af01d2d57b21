#pragma once

#include "fingerprint.h"
#include "ttrace/recorder.h"

namespace ttrace {

/// What a gate asks of a job that it runs for the first time.
[[nodiscard]] Run first_run(const Gate& gate);

/// The recordings of the reference that all candidates of a check share. Each is made at most once,
/// or taken from an earlier check with the same fingerprint. Every method throws `Error`.
class ReferenceRuns {
 public:
  /// Records the plain reference, or reuses it.
  ReferenceRuns(const Gate& gate, const std::filesystem::path& folder, Recorder& recorder);

  [[nodiscard]] const Recording& plain() const { return plain_; }
  /// One of these recordings, altered. Each suffix must stand for one alteration.
  [[nodiscard]] const Recording& altered(const Recording& from, const std::string& suffix,
                                         const std::function<void(Run&)>& alter);
  /// A recording that has the whole starting weights, if one has been made.
  [[nodiscard]] const Recording* with_weights() const;
  /// Whether the plain recording has sketches that nobody asked for.
  [[nodiscard]] bool sketched_by_size() const;
  /// Empty if the plain recording is new.
  [[nodiscard]] const std::filesystem::path& reused_from() const { return reused_from_; }

  /// How many jobs `calibrate` would launch.
  [[nodiscard]] static int calibration_jobs(const Recording& recording, DType candidate_dtype,
                                            Calibration::Mode mode);
  /// Makes `compare` find the calibration for that dtype. It is measured only once.
  void calibrate(const Recording& recording, DType candidate_dtype, Calibration::Mode mode);
  /// Makes it find none, so that no candidate gets the calibration of an earlier one's dtype.
  static void deactivate_calibration(const Recording& recording);

 private:
  /// Returns the folder that it reused, if any.
  std::filesystem::path reuse_or_record(Recording& recording, int jobs_after);
  [[nodiscard]] std::filesystem::path reuse(const Recording& recording) const;
  /// Writes the key by which later checks reuse it, unless the fingerprint no longer holds.
  void write_key(const Recording& recording);
  /// What failed for one candidate is not launched again for the next.
  template <typename Work>
  void unless_failed_before(const std::filesystem::path& result, Work work);

  const Gate& gate_;
  Recorder& recorder_;
  std::optional<Fingerprint> fingerprint_;
  Recording plain_;
  std::map<std::filesystem::path, Recording> altered_;
  std::filesystem::path reused_from_;
  std::map<std::filesystem::path, Problem> failures_;
};

}  // namespace ttrace
