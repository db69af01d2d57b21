#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "ttrace/dtype.h"
#include "ttrace/rules.h"

namespace ttrace {

/// A tensor in one piece, row-major.
struct WholeTensor {
  DType dtype = DType::f32;
  Shape shape;
  std::vector<std::byte> bytes;
};

/// Thrown for a tensor that has no layout against the reference. report/ has the words for it.
struct NotAligned : Error {
  NotAligned(const TensorId& id, Evidence why)
      : Error("cannot line " + to_string(id) + " up with the reference", {},
              "open the trace without reference= to read its shards"),
        reason(std::move(why)) {}

  Evidence reason;
};

/// Puts a trace's tensors together. For one thread; all failures throw `Error`.
///
/// Layouts that no framework declares are inferred against `reference`. Names, microbatches and
/// the shapes of activations are then the reference's.
class TraceReader {
 public:
  /// A choice may be left open where there is only one.
  struct Query {
    std::string name;  ///< As `to_string` writes a `TensorId`.
    int step = 0;
    std::optional<int> microbatch;
    std::optional<int> replica;   ///< Among the copies that differ.
    bool widen_bfloat16 = false;  ///< To FP32.
  };

  explicit TraceReader(const std::filesystem::path& trace,
                       const std::optional<std::filesystem::path>& reference = std::nullopt,
                       Rules rules = {});
  TraceReader(const TraceReader&) = delete;
  TraceReader& operator=(const TraceReader&) = delete;
  ~TraceReader();

  [[nodiscard]] std::vector<int> steps() const;
  /// In execution order. An empty pattern selects all.
  [[nodiscard]] std::vector<std::string> names(int step, const std::string& pattern);
  /// Over all data-parallel replicas.
  [[nodiscard]] int microbatches(int step);
  /// Stored values come bit for bit. Sums of shards and FP8 come as FP32.
  [[nodiscard]] WholeTensor read(const Query& query);

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace ttrace
