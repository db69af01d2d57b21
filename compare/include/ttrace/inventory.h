#pragma once

#include <filesystem>
#include <map>

#include "ttrace/layout.h"
#include "ttrace/rules.h"
#include "ttrace/run.h"

namespace ttrace {

/// Figures about some values. All but the counts are of the finite ones, and NaN without any.
struct Summary {
  std::int64_t count = 0;
  std::int64_t zeros = 0;
  std::int64_t non_finite = 0;
  double min = 0;
  double max = 0;
  double mean = 0;
  double deviation = 0;
  double norm = 0;
};

/// What a trace holds.
struct Inventory {
  struct Part {
    int rank = 0;
    int microbatch = 0;
    Shape shape;
    Summary summary;
    std::optional<int> same_as;  ///< The first rank with these very values, if it is another.
  };

  struct Item {
    TensorId id;
    DType dtype = DType::f32;
    Shape shape;  ///< Of its first shard.
    int shards = 0;
    std::string layout;  ///< With its source.
    bool sketched = false;
    std::vector<Part> parts;  ///< Only with statistics, which a sketch does not have.
    /// Over all microbatches, with each replica counted once. Only if the layout is declared.
    std::optional<Summary> whole;
  };

  int ranks = 0;
  std::vector<int> steps;
  std::uintmax_t bytes = 0;
  int calibration_runs = 0;
  std::string command;
  std::map<std::string, std::string> versions;
  std::vector<Item> items;          ///< In execution order.
  std::vector<Problem> unreadable;  ///< One for each step that could not be opened.
  /// Set if no layout could be inferred against the reference. Its `problem` says why.
  std::optional<Report> incomparable;
};

struct InventoryOptions {
  std::string pattern;  ///< Empty for all tensors.
  std::optional<Steps> steps;
  /// Layouts that no framework declares can be inferred only against a reference.
  std::optional<std::filesystem::path> reference;
  Rules rules;
  /// Reads the values of all that is listed. They are read anyway if that is a single tensor.
  bool statistics = false;
};

/// Throws `Error`, also if the options select nothing.
[[nodiscard]] Inventory take_inventory(const std::filesystem::path& trace,
                                       const InventoryOptions& options = {});

}  // namespace ttrace
