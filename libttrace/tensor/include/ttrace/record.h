#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "ttrace/dtype.h"
#include "ttrace/id.h"
#include "ttrace/layout.h"
#include "ttrace/sketch_form.h"

namespace ttrace {

/// One call of a module on one rank.
struct Call {
  std::string module;
  std::string type;  ///< The module's class.
  int index = 0;     ///< Among the module's calls in this microbatch; recomputations count apart.
  int microbatch = 0;
  int chunk = 0;    ///< Which of the rank's pipeline chunks ran it.
  int parent = -1;  ///< The row of the enclosing call.
  bool recomputed = false;
  /// A logical clock, which advances at every entry and exit on this rank.
  std::int64_t entered = 0;
  std::int64_t left = 0;

  friend auto operator<=>(const Call&, const Call&) = default;
};

/// What exact mode knows of a tensor beside its twin, which is stored as float64.
struct TwinDTypes {
  DType real = DType::f64;  ///< The dtype that the job sees.
  /// What an ordinary run would last have rounded it to: coarser than `real` after an upcast.
  DType digits = DType::f64;
  DType lineage =
      DType::f64;  ///< The coarsest that it would have been computed through in this step.
  DType precision = DType::f64;  ///< Coarser than float64 if it may depend on a leak.

  friend bool operator==(const TwinDTypes&, const TwinDTypes&) = default;
};

/// One rank's shard of a tensor, for one microbatch.
struct Record {
  TensorId id;
  int call_row = -1;  ///< In the file's calls; -1 for parameters and the like.
  DType dtype = DType::f32;
  Shape shape;
  Layout layout;  ///< As far as the framework declares it.
  /// The part of the flattened shard that is stored. All of it if unset.
  std::optional<Slice> flat;
  /// Why there are no values, if they could not be captured.
  std::string missing;
  /// For FP8: the tensor is the stored values divided by this.
  std::optional<double> scale;
  /// If the run continued with the reference's tensor instead: the relative error between the two.
  std::optional<double> replaced;
  TwinDTypes twin;  ///< All float64 unless the run is in exact mode.
  SketchForm sketch;

  // The writer fills these in. Records with equal values share one offset.
  std::int64_t dataset = -1;
  std::int64_t offset = 0;
  std::uint64_t checksum = 0;

  [[nodiscard]] Slice stored() const { return flat.value_or(Slice{0, element_count(shape)}); }
  [[nodiscard]] std::int64_t bytes() const {
    return missing.empty() ? stored_bytes(sketch, dtype, shape, stored()) : 0;
  }
};

/// The metadata of one rank's step.
struct Header {
  std::string run_id;
  int step = 0;
  int rank = 0;
  int world_size = 1;
  std::vector<Coordinate> axes;
  /// Versions, the command, the loss scale and so on; docs/reference/format.md lists the keys.
  std::map<std::string, std::string> facts;

  [[nodiscard]] std::string fact(const std::string& key) const {
    const auto found = facts.find(key);
    return found == facts.end() ? std::string() : found->second;
  }
};

}  // namespace ttrace
