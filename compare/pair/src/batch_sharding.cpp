#include "batch_sharding.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <set>

#include "graph/possible_layouts.h"
#include "graph/whole_reader.h"

namespace ttrace {
namespace {

constexpr double kIgnoredLabel = -100;
/// How many of a sample's values the search for a similar sample looks at.
constexpr std::size_t kKeptValues = 4096;
/// A longer sample of floats is known by so many stretches of that length, spread evenly over it.
constexpr std::int64_t kHashedStretches = 64;
/// Of all samples together. That search gives up long before it has seen so many.
constexpr std::size_t kMaxKeptValues = 1 << 22;
/// With more rows, as when a model takes a flat list of tokens or points, a microbatch is a sample.
constexpr std::int64_t kMaxSamples = 1 << 17;

/// The shards of the first stage that has the tensor.
std::vector<Shard> entering(const Tensor& tensor) {
  std::vector<Shard> shards = tensor.shards;
  std::erase_if(shards,
                [&](const Shard& shard) { return shard.stage != tensor.shards.front().stage; });
  return shards;
}

/// The first stage's shards of the run's first activation. They show its microbatches.
std::vector<Shard> first_shards(const RunGraph& graph) {
  if (const Tensor* input = first_input(graph)) return entering(*input);
  const auto found =
      std::ranges::find_if(graph.tensors(), [](const Tensor* t) { return t->call >= 0; });
  return found == graph.tensors().end() ? std::vector<Shard>() : entering(**found);
}

/// Ranks with the same index on the batch axis are one replica.
std::optional<std::map<int, int>> declared_replicas(const RunGraph& graph,
                                                    const std::vector<Shard>& shards) {
  std::map<int, int> replicas;
  for (const Shard& shard : shards) {
    const auto& axes = graph.axes(shard.rank);
    const auto data = std::ranges::find(axes, graph.info().batch_axis, &Coordinate::axis);
    if (data == axes.end()) return std::nullopt;
    replicas[shard.stage_rank] = data->index;
  }
  return replicas;
}

std::map<int, int> replicas_by_content(const std::vector<Shard>& shards) {
  std::map<int, std::vector<std::uint64_t>> inputs;
  for (const Shard& shard : shards) inputs[shard.stage_rank].push_back(shard.record->checksum);
  std::map<std::vector<std::uint64_t>, int> distinct;
  std::map<int, int> replicas;
  for (const auto& [stage_rank, sums] : inputs) {
    replicas[stage_rank] =
        distinct.try_emplace(sums, static_cast<int>(distinct.size())).first->second;
  }
  return replicas;
}

/// Each way of making one run of neighbouring mesh axes the data-parallel one.
std::vector<std::map<int, int>> possible_replicas(int stage_ranks) {
  std::vector<std::map<int, int>> found;
  for (int size = stage_ranks; size >= 1; --size) {
    for (int stride = 1; stride <= (size == 1 ? 1 : stage_ranks / size); ++stride) {
      if (stage_ranks % (size * stride) != 0) continue;
      auto& replicas = found.emplace_back();
      for (int stage_rank = 0; stage_rank < stage_ranks; ++stage_rank)
        replicas[stage_rank] = stage_rank / stride % size;
    }
  }
  return found;
}

/// So that runs in FP32 and in BF16 give a sample the same key.
float rounded_to_bfloat16(double value) {
  const auto bits = std::bit_cast<std::uint32_t>(static_cast<float>(value));
  return std::isnan(value) ? NAN
                           : std::bit_cast<float>((bits + 0x7fffU + (bits >> 16U & 1U)) & ~0xffffU);
}

/// Some positions of one row of an input.
struct Excerpt {
  std::uint64_t hash = 0;
  std::vector<float> first;  ///< Up to `kKeptValues` of its values.
  std::int64_t ignored = 0;  ///< How many are the label that does not count.
};

/// A model input as [batch, sequence, ...], whichever way round it is stored.
class InputGrid {
 public:
  InputGrid(const Assembly& assembly, int batch_dim)
      : whole_(assembly), transposed_(batch_dim == 1) {
    Shape shape = assembly.shape;
    if (transposed_) std::swap(shape[0], shape[1]);
    rows = shape.empty() ? 1 : shape[0];
    length = shape.size() < 2 ? 1 : shape[1];
    width_ = element_count(shape) / std::max<std::int64_t>(rows * length, 1);
  }

  /// All of it as one row with one position.
  explicit InputGrid(const Assembly& assembly)
      : rows(1), length(1), whole_(assembly), width_(element_count(assembly.shape)) {}

  /// The first value of a position.
  [[nodiscard]] double at(std::int64_t row, std::int64_t position) const {
    return whole_.read({start(row, position), start(row, position) + 1}).front();
  }

  [[nodiscard]] Excerpt take(std::int64_t row, Slice span, bool floating,
                             std::uint64_t seed = 0) const {
    Excerpt excerpt{.hash = seed};
    std::vector<float> block;
    const auto flush = [&] {
      excerpt.hash = checksum(std::as_bytes(std::span(block)), excerpt.hash);
      excerpt.ignored += floating ? 0 : std::ranges::count(block, kIgnoredLabel);
      if (excerpt.first.empty()) excerpt.first = block;
      block.clear();
    };
    constexpr auto kStretch = static_cast<std::int64_t>(kKeptValues);
    const auto every = floating ? 1 + (span.size() * width_ / kStretch / kHashedStretches) : 1;
    const auto together = transposed_ ? 1 : span.size();
    std::int64_t seen = 0;
    for (auto position = span.begin; position < span.end; position += together) {
      const auto end = start(row, position) + (together * width_);
      for (std::int64_t next = start(row, position), count = 0; next < end;
           next += count, seen += count) {
        count = std::min(end - next, kStretch - (seen % kStretch));
        if (seen / kStretch % every != 0) continue;
        const auto had = block.size();
        block.resize(had + static_cast<std::size_t>(count));
        std::ranges::transform(whole_.read({next, next + count}), &block[had], [&](double value) {
          return floating ? rounded_to_bfloat16(value) : static_cast<float>(value);
        });
        if (block.size() == kKeptValues) flush();
      }
    }
    flush();
    return excerpt;
  }

  std::int64_t rows = 0;
  std::int64_t length = 0;

 private:
  [[nodiscard]] std::int64_t start(std::int64_t row, std::int64_t position) const {
    return width_ * (transposed_ ? (position * rows) + row : (row * length) + position);
  }

  mutable WholeReader whole_;
  bool transposed_ = false;
  std::int64_t width_ = 0;
};

using InputsByRole = std::map<NameRole, InputGrid>;

/// The documents of a row. Padding is where a two-dim attention mask is 0, and a document begins
/// where the position ids go back to 0.
std::vector<Slice> documents(const InputGrid& input, const InputsByRole& others, std::int64_t row) {
  Slice used{0, input.length};
  if (const auto mask = others.find(NameRole::attention_mask); mask != others.end()) {
    while (used.size() > 0 && mask->second.at(row, used.begin) == 0) ++used.begin;
    while (used.size() > 0 && mask->second.at(row, used.end - 1) == 0) --used.end;
  }
  std::vector<Slice> found = {used};
  if (const auto ids = others.find(NameRole::positions); ids != others.end()) {
    for (auto position = used.begin + 1; position < used.end; ++position) {
      if (ids->second.at(row, position) != 0 || ids->second.at(row, position - 1) == 0) continue;
      found.back().end = position;
      found.push_back({position, used.end});
    }
  }
  return found;
}

void add_samples(SampleValues& read, std::size_t index, const InputGrid& input,
                 const InputsByRole& others, bool floating) {
  Microbatch& microbatch = read.batches.microbatches[index];
  microbatch.rows = input.rows;
  microbatch.length = input.length;
  const auto labels = others.find(NameRole::labels);
  for (std::int64_t row = 0; row < input.rows; ++row) {
    for (const Slice span : documents(input, others, row)) {
      Excerpt excerpt = input.take(row, span, floating);
      Sample sample{index, row, span, excerpt.hash};
      sample.padded = span.size() == input.length
                          ? sample.key
                          : input.take(row, {0, input.length}, floating).hash;
      microbatch.targets += span.size();
      if (labels != others.end()) {
        const Excerpt targets = labels->second.take(row, span, false);
        sample.labels = targets.hash;
        microbatch.targets -= targets.ignored;
      }
      read.batches.ragged = read.batches.ragged || span.size() != input.length;
      read.batches.samples.push_back(sample);
      if (read.values.size() * excerpt.first.size() > kMaxKeptValues) excerpt.first = {};
      read.values.push_back(std::move(excerpt.first));
    }
  }
}

/// One of the model's other inputs, with its shards by microbatch.
struct OtherInput {
  NameRole role;
  std::vector<std::vector<Shard>> groups;
};

std::vector<const Tensor*> inputs_beside(const RunGraph& graph, const Tensor& first) {
  auto tensors = graph.call(first.call).tensors;
  std::erase_if(tensors, [&](const Tensor* tensor) {
    return tensor == &first || tensor->id.role != Role::input || !tensor->missing().empty();
  });
  return tensors;
}

std::vector<OtherInput> labels_and_masks(const RunGraph& graph, const Tensor& first,
                                         const Batches& batches) {
  std::vector<OtherInput> found;
  for (const Tensor* tensor : inputs_beside(graph, first)) {
    const std::string name = tensor->id.path.substr(tensor->id.path.rfind('.') + 1);
    if (const NameRole role = graph.info().role_of(NameOf::input, name); role != NameRole::none)
      found.push_back({role, batches.group(*tensor)});
  }
  return found;
}

/// Those that have one number for each position of the first input.
InputsByRole grids_of(std::span<const OtherInput> inputs, std::size_t index,
                      const BatchSharding& sharding, const InputGrid& first) {
  InputsByRole others;
  for (const auto& [role, groups] : inputs) {
    const auto assembly = assemble(groups[index], sharding.layout);
    if (!assembly || assembly->shape.size() != 2) continue;
    InputGrid grid(*assembly, sharding.batch_dim);
    if (grid.rows == first.rows && grid.length == first.length)
      others.emplace(role, std::move(grid));
  }
  return others;
}

/// How many labels count, if they are not one for each position, as a decoder's are not.
std::optional<std::int64_t> count_other_labels(std::span<const OtherInput> inputs,
                                               std::size_t index, const BatchSharding& sharding) {
  const auto labels = std::ranges::find(inputs, NameRole::labels, &OtherInput::role);
  const auto assembly =
      labels != inputs.end() ? assemble(labels->groups[index], sharding.layout) : std::nullopt;
  if (!assembly || assembly->shape.empty()) return std::nullopt;
  return element_count(assembly->shape) - InputGrid(*assembly).take(0, {0, 1}, false).ignored;
}

/// Some models mark padding with 1 or with a negative number, and what counts with 0. Such a mask
/// would leave only padding to compare, which has fewer different values than what it pads.
template <typename GridsOf>
bool is_zero_at_padding(std::size_t microbatches, GridsOf grids_of_microbatch) {
  constexpr std::int64_t kMaxLooks = 1 << 16;
  std::set<double> kept;
  std::set<double> masked;
  std::int64_t looks = 0;
  for (std::size_t index = 0; index < microbatches && looks < kMaxLooks; ++index) {
    const auto [input, others] = grids_of_microbatch(index);
    const auto mask = others.find(NameRole::attention_mask);
    for (std::int64_t row = 0; mask != others.end() && row < input.rows && looks < kMaxLooks;
         ++row) {
      for (std::int64_t position = 0; position < input.length; ++position, ++looks) {
        const double mark = mask->second.at(row, position);
        const double value = input.at(row, position);
        if (mark < 0) return false;
        if (!std::isnan(value)) (mark == 0 ? masked : kept).insert(value);
      }
    }
  }
  return kept.size() >= std::max<std::size_t>(masked.size(), 2);
}

/// The first input may be the same for many samples, as a timestep or a user's id is.
void hash_other_input(const Tensor& tensor, Batches& batches, const BatchSharding& sharding) {
  const auto groups = batches.group({.shards = entering(tensor)});
  for (std::size_t index = 0; index < batches.microbatches.size(); ++index) {
    const auto assembly = assemble(groups[index], sharding.layout);
    if (!assembly || std::ssize(assembly->shape) <= sharding.batch_dim ||
        assembly->shape[static_cast<std::size_t>(sharding.batch_dim)] !=
            batches.microbatches[index].rows)
      continue;
    const InputGrid grid(*assembly, sharding.batch_dim);
    for (Sample& sample :
         std::ranges::equal_range(batches.samples, index, {}, &Sample::microbatch)) {
      sample.rest =
          grid.take(sample.row, {0, grid.length}, is_floating(tensor.dtype()), sample.rest).hash;
    }
  }
}

Batches assign_microbatches(const std::vector<Shard>& shards, const BatchSharding& sharding) {
  Batches batches;
  std::map<std::pair<int, int>, std::set<int>> microbatches;
  for (const Shard& shard : shards) {
    const int replica = sharding.replica_of.at(shard.stage_rank);
    microbatches[{shard.microbatch, replica}].insert(shard.stage_rank);
    batches.replicas = std::max(batches.replicas, replica + 1);
  }
  for (const auto& [key, stage_ranks] : microbatches) {
    for (const int stage_rank : stage_ranks)
      batches.microbatch_of[{stage_rank, key.first}] = batches.microbatches.size();
    batches.microbatches.push_back({.stage_ranks = {stage_ranks.begin(), stage_ranks.end()}});
  }
  for (const auto& [size, split] : sharding.layout.factors)
    batches.slices *= split.cuts() ? size : 1;
  return batches;
}

}  // namespace

const Tensor* first_input(const RunGraph& graph) {
  if (graph.calls().empty()) return nullptr;
  for (const Tensor* tensor : graph.call(0).tensors) {
    const bool has_dims = tensor->missing().empty() && !tensor->shard_shape().empty();
    if (tensor->id.role == Role::input && has_dims && tensor->shards.front().stage == 0)
      return tensor;
  }
  return nullptr;
}

std::optional<bool> Batches::share_samples(const Shard& a, const Shard& b) const {
  const auto first = microbatch_of.find({a.stage_rank, a.microbatch});
  const auto second = microbatch_of.find({b.stage_rank, b.microbatch});
  if (first == microbatch_of.end() || second == microbatch_of.end()) return std::nullopt;
  return first->second == second->second;
}

std::vector<std::vector<Shard>> Batches::group(const Tensor& tensor) const {
  std::vector<std::vector<Shard>> groups(microbatches.size());
  for (const Shard& shard : tensor.shards) {
    // A shard of no microbatch gets a group of its own, which pairs with nothing.
    const auto found = microbatch_of.find({shard.stage_rank, shard.microbatch});
    (found != microbatch_of.end() ? groups[found->second] : groups.emplace_back()).push_back(shard);
  }
  return groups;
}

std::vector<BatchSharding> possible_shardings(const RunGraph& graph) {
  const auto shards = first_shards(graph);
  const auto declared = declared_replicas(graph, shards);
  std::vector assignments = {declared.value_or(replicas_by_content(shards))};
  const int stage_ranks = static_cast<int>(assignments.front().size());
  if (first_input(graph) == nullptr) return {{.replica_of = assignments.front()}};
  if (!declared) std::ranges::copy(possible_replicas(stage_ranks), std::back_inserter(assignments));

  const Shape& local = shards.front().record->shape;
  std::vector<BatchSharding> found;
  for (int batch_dim = 0; batch_dim < (local.size() > 1 ? 2 : 1); ++batch_dim) {
    for (const auto& replica_of : assignments) {
      const auto sharing = std::ranges::count_if(replica_of, [&](const auto& entry) {
        return entry.second == replica_of.begin()->second;
      });
      for (const InferredLayout& coarse : coarse_layouts(static_cast<int>(sharing), local.size())) {
        for (InferredLayout& layout : refinements(coarse, local, {.any_stride = true})) {
          const auto plain = [](const InferredLayout::Factor& factor) {
            return factor.split.sections.empty();
          };
          if (std::ranges::all_of(layout.factors, plain))
            found.push_back({replica_of, std::move(layout), batch_dim});
        }
      }
    }
  }
  return found;
}

std::optional<SampleValues> read_samples(const RunGraph& graph, const BatchSharding& sharding) {
  const auto shards = first_shards(graph);
  const auto placed = [&](const Shard& shard) {
    return sharding.replica_of.contains(shard.stage_rank);
  };
  if (!std::ranges::all_of(shards, placed)) return std::nullopt;
  SampleValues read{.batches = assign_microbatches(shards, sharding)};
  const Tensor* first = first_input(graph);
  const auto groups = read.batches.group({.shards = shards});
  const auto others =
      first != nullptr ? labels_and_masks(graph, *first, read.batches) : std::vector<OtherInput>();
  std::vector<Assembly> inputs;
  std::int64_t rows = 0;
  for (std::size_t index = 0; index < groups.size(); ++index) {
    if (first == nullptr) {  // Then only their order can pair the microbatches.
      read.batches.samples.push_back({.microbatch = index});
      read.values.emplace_back();
      continue;
    }
    auto assembly = assemble(groups[index], sharding.layout);
    if (!assembly || std::ssize(assembly->shape) <= sharding.batch_dim) return std::nullopt;
    rows +=
        std::min(assembly->shape[static_cast<std::size_t>(sharding.batch_dim)], kMaxSamples + 1);
    inputs.push_back(std::move(*assembly));
  }
  const bool by_row = rows <= kMaxSamples;
  const auto grid_of = [&](std::size_t index) {
    const InputGrid input =
        by_row ? InputGrid(inputs[index], sharding.batch_dim) : InputGrid(inputs[index]);
    return std::pair(input, by_row ? grids_of(others, index, sharding, input) : InputsByRole());
  };
  const bool masks_padding = is_zero_at_padding(inputs.size(), grid_of);
  for (std::size_t index = 0; index < inputs.size(); ++index) {
    auto [input, beside] = grid_of(index);
    if (!masks_padding) beside.erase(NameRole::attention_mask);
    add_samples(read, index, input, beside, is_floating(first->dtype()));
    if (beside.contains(NameRole::labels)) continue;
    if (const auto count = count_other_labels(others, index, sharding))
      read.batches.microbatches[index].targets = *count;
  }
  std::set<std::uint64_t> keys;
  for (const Sample& sample : read.batches.samples) keys.insert(sample.key);
  if (first != nullptr && keys.size() < read.batches.samples.size()) {
    for (const Tensor* tensor : inputs_beside(graph, *first))
      hash_other_input(*tensor, read.batches, sharding);
  }
  return read;
}

}  // namespace ttrace
