#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "ttrace/store.h"
#include "ttrace/trace_file.h"

namespace ttrace {

/// Turns a name of the candidate into the reference's. Each `*` in `to` stands for what the
/// same `*` in `from` matched. Renaming a module also renames its children and parameters.
struct Rename {
  std::string from;
  std::string to;
};

/// The new name, if the rule applies.
[[nodiscard]] std::optional<std::string> renamed(const Rename& rule, const std::string& name);

/// What a follow-up run needs from an earlier one: the reference's whole starting weights, and
/// what the rules file says about them. `compare/` writes it, and each rank takes its part.
class Plan {
 public:
  /// Collects a plan's file.
  class Writer {
   public:
    explicit Writer(const std::filesystem::path& path) : file_(path) {}

    /// `split` is how a rule shards this weight, if the framework declares no layout.
    void add_weight(const std::string& name, DType dtype, const Shape& shape,
                    const std::byte* values, const std::optional<Split>& split);
    void commit(const std::vector<Rename>& renames);

   private:
    FileWriter file_;
    Header header_;
  };

  struct Part {
    DType dtype;
    std::vector<std::byte> bytes;
  };

  explicit Plan(const std::filesystem::path& path);

  /// The shape of the reference's weight, if it has one of that name.
  [[nodiscard]] std::optional<Shape> shape_of_weight(const std::string& name) const;
  /// The values of a rank's shard. Nothing if the reference has no weight of that name, which
  /// the comparison then reports. Throws `Error` if the shard's place is unknown.
  [[nodiscard]] std::optional<Part> weight(std::string name, Layout layout, const Shape& shape,
                                           int rank, int world_size) const;

 private:
  [[nodiscard]] std::string reference_name(const std::string& name) const;

  TraceFile file_;
  std::map<std::string, const RecordView*> weights_;
  std::vector<Rename> renames_;
};

/// The reference's tensors that replace one rank's own in one step, for isolation or replayed
/// routing. They are in a step file, under the calls of an earlier run of the same job.
class Substitutes {
 public:
  /// Nothing if the plan in the trace's folder has none for this step and rank.
  [[nodiscard]] static std::optional<Substitutes> open(const std::filesystem::path& folder,
                                                       int step, int rank);

  /// A tensor of a parameter is under an empty `Call`.
  [[nodiscard]] const RecordView* find(const Call& call, const TensorId& id) const;
  [[nodiscard]] Values values(const RecordView& record) const { return file_.values(record); }

 private:
  explicit Substitutes(const std::filesystem::path& path);

  TraceFile file_;
  /// By id, chunk and microbatch.
  std::map<std::tuple<TensorId, int, int>, const RecordView*> records_;
};

/// Calls `visit(offset in the whole, offset in the shard, count)` for each run of elements that
/// is contiguous in both.
template <typename Visit>
void for_each_contiguous_run(const Region& region, const Shape& whole, Visit visit) {
  if (region.empty()) return visit(std::int64_t{0}, std::int64_t{0}, std::int64_t{1});
  std::int64_t local = 0;
  const auto walk = [&](const auto& self, std::size_t dim, std::int64_t base) -> void {
    for (const Slice& slice : region[dim]) {
      if (dim + 1 == region.size()) {
        visit((base * whole[dim]) + slice.begin, local, slice.size());
        local += slice.size();
        continue;
      }
      for (auto i = slice.begin; i < slice.end; ++i) self(self, dim + 1, (base * whole[dim]) + i);
    }
  };
  walk(walk, 0, 0);
}

}  // namespace ttrace
