#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "ttrace/error_model.h"
#include "ttrace/id.h"

namespace ttrace {

/// How far jittered runs of a reference strayed from it. It holds raw sums and no thresholds, so
/// that a later version can judge by it with other margins.
class Calibration {
 public:
  /// In an isolated run, each module's noise is its own alone.
  enum class Mode : std::uint8_t { plain, isolated };

  /// How many jittered runs to make. Where errors cannot travel, noise varies less between runs.
  [[nodiscard]] static constexpr int runs_for(Mode mode) { return mode == Mode::plain ? 4 : 2; }

  Calibration(DType dtype, Mode mode) : dtype_(dtype), mode_(mode) {}

  /// The dtype whose round-off the jitter imitated.
  [[nodiscard]] DType dtype() const { return dtype_; }
  [[nodiscard]] int runs() const;
  [[nodiscard]] std::vector<int> steps() const;
  /// Its name in a trace's folder.
  [[nodiscard]] std::string_view file() const;

  /// Ties a step's figures to the files that they were measured on.
  void bind(int step, std::uint64_t digest) { digests_[step] = digest; }
  [[nodiscard]] bool describes(int step, std::uint64_t digest) const;

  void add(const TensorId& id, const Statistics& statistics);
  /// The larger of a tensor's own noise and what the same tensor of the other layers suggests.
  /// Only a loaded calibration knows the latter.
  [[nodiscard]] std::optional<Noise> noise(const TensorId& id) const;

  void save(const std::filesystem::path& folder) const;
  /// Nothing if the trace has no calibration. Throws `Error` if it is damaged.
  [[nodiscard]] static std::optional<Calibration> load(const std::filesystem::path& folder,
                                                       Mode mode = Mode::plain);

 private:
  struct Squares {
    int runs = 0;
    Noise sum;
    Noise pooled;
  };

  void pool();

  DType dtype_;
  Mode mode_;
  std::map<int, std::uint64_t> digests_;
  std::map<std::string, Squares> tensors_;
};

/// A name without its layer and expert numbers.
[[nodiscard]] std::string kind_of(const std::string& name);

}  // namespace ttrace
