#include "batches.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <set>

#include "guesses.h"
#include "whole.h"

namespace ttrace {
namespace {

constexpr double kIgnoredLabel = -100;
/// As much of a sample as a search for a similar one looks at.
constexpr std::size_t kKeptValues = 4096;
/// Of all samples together. That search gives up long before it has seen so many.
constexpr std::size_t kMostKeptValues = 1 << 22;
/// With more rows, as when a model takes a flat list of tokens or points, a microbatch is a sample.
constexpr std::int64_t kMostSamples = 1 << 17;

/// The shards of the first stage that has the tensor.
std::vector<Shard> entering(const Tensor& tensor) {
  std::vector<Shard> shards = tensor.shards;
  std::erase_if(shards,
                [&](const Shard& shard) { return shard.stage != tensor.shards.front().stage; });
  return shards;
}

/// The first stage's shards of whatever the run's first call left, to count its microbatches by.
std::vector<Shard> first_shards(const Catalog& catalog) {
  if (const Tensor* input = first_input(catalog)) return entering(*input);
  const auto found =
      std::ranges::find_if(catalog.tensors(), [](const Tensor* t) { return t->call >= 0; });
  return found == catalog.tensors().end() ? std::vector<Shard>() : entering(**found);
}

/// Lanes that differ in nothing but tensor- and context-parallel rank are one replica.
std::optional<std::map<int, int>> declared_replicas(const Catalog& catalog,
                                                    const std::vector<Shard>& shards) {
  std::map<int, int> replicas;
  for (const Shard& shard : shards) {
    const auto& axes = catalog.files()[static_cast<std::size_t>(shard.rank)].header().axes;
    const auto data = std::ranges::find(axes, "dp", &Coordinate::axis);
    if (data == axes.end()) return std::nullopt;
    replicas[shard.lane] = data->index;
  }
  return replicas;
}

std::map<int, int> replicas_by_content(const std::vector<Shard>& shards) {
  std::map<int, std::vector<std::uint64_t>> inputs;
  for (const Shard& shard : shards) inputs[shard.lane].push_back(shard.record->checksum);
  std::map<std::vector<std::uint64_t>, int> distinct;
  std::map<int, int> replicas;
  for (const auto& [lane, sums] : inputs) {
    replicas[lane] = distinct.try_emplace(sums, static_cast<int>(distinct.size())).first->second;
  }
  return replicas;
}

/// Each way of making one run of neighbouring mesh axes the data-parallel one.
std::vector<std::map<int, int>> possible_replicas(int lanes) {
  std::vector<std::map<int, int>> found;
  for (int size = lanes; size >= 1; --size) {
    for (int stride = 1; stride <= (size == 1 ? 1 : lanes / size); ++stride) {
      if (lanes % (size * stride) != 0) continue;
      auto& replicas = found.emplace_back();
      for (int lane = 0; lane < lanes; ++lane) replicas[lane] = lane / stride % size;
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
class Grid {
 public:
  Grid(const Assembly& assembly, int batch_dim) : whole_(assembly), transposed_(batch_dim == 1) {
    Shape shape = assembly.shape;
    if (transposed_) std::swap(shape[0], shape[1]);
    rows = shape.empty() ? 1 : shape[0];
    length = shape.size() < 2 ? 1 : shape[1];
    width_ = element_count(shape) / std::max<std::int64_t>(rows * length, 1);
  }

  /// All of it as one row with one position.
  explicit Grid(const Assembly& assembly)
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
    const auto together = transposed_ ? 1 : span.size();
    for (auto position = span.begin; position < span.end; position += together) {
      const auto end = start(row, position) + (together * width_);
      for (auto next = start(row, position); next < end;) {
        const auto had = block.size();
        const auto count = std::min(end - next, static_cast<std::int64_t>(kKeptValues - had));
        block.resize(had + static_cast<std::size_t>(count));
        std::ranges::transform(whole_.read({next, next + count}), &block[had], [&](double value) {
          return floating ? rounded_to_bfloat16(value) : static_cast<float>(value);
        });
        next += count;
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

using Others = std::map<std::string, Grid>;

/// The documents of a row. Padding is where a two-dim attention mask is 0, and a document begins
/// where the position ids go back to 0.
std::vector<Slice> documents(const Grid& input, const Others& others, std::int64_t row) {
  Slice used{0, input.length};
  if (const auto mask = others.find("attention_mask"); mask != others.end()) {
    while (used.size() > 0 && mask->second.at(row, used.begin) == 0) ++used.begin;
    while (used.size() > 0 && mask->second.at(row, used.end - 1) == 0) --used.end;
  }
  std::vector<Slice> found = {used};
  if (const auto ids = others.find("position_ids"); ids != others.end()) {
    for (auto position = used.begin + 1; position < used.end; ++position) {
      if (ids->second.at(row, position) != 0 || ids->second.at(row, position - 1) == 0) continue;
      found.back().end = position;
      found.push_back({position, used.end});
    }
  }
  return found;
}

void add_samples(Contents& contents, std::size_t index, const Grid& input, const Others& others,
                 bool floating) {
  Cell& cell = contents.batches.cells[index];
  cell.rows = input.rows;
  cell.length = input.length;
  const auto labels = others.find("labels");
  for (std::int64_t row = 0; row < input.rows; ++row) {
    for (const Slice span : documents(input, others, row)) {
      Excerpt excerpt = input.take(row, span, floating);
      Sample sample{index, row, span, excerpt.hash};
      sample.padded = span.size() == input.length
                          ? sample.key
                          : input.take(row, {0, input.length}, floating).hash;
      cell.targets += span.size();
      if (labels != others.end()) {
        const Excerpt targets = labels->second.take(row, span, false);
        sample.labels = targets.hash;
        cell.targets -= targets.ignored;
      }
      contents.batches.ragged = contents.batches.ragged || span.size() != input.length;
      contents.batches.samples.push_back(sample);
      if (contents.values.size() * excerpt.first.size() > kMostKeptValues) excerpt.first = {};
      contents.values.push_back(std::move(excerpt.first));
    }
  }
}

/// One of the model's other inputs, with its shards by cell.
struct OtherInput {
  std::string name;
  std::vector<std::vector<Shard>> groups;
};

std::vector<const Tensor*> inputs_beside(const Catalog& catalog, const Tensor& first) {
  auto tensors = catalog.call(first.call).tensors;
  std::erase_if(tensors, [&](const Tensor* tensor) {
    return tensor == &first || tensor->id.role != Role::input || !tensor->missing().empty();
  });
  return tensors;
}

std::vector<OtherInput> labels_and_masks(const Catalog& catalog, const Tensor& first,
                                         const Batches& batches) {
  std::vector<OtherInput> found;
  for (const Tensor* tensor : inputs_beside(catalog, first)) {
    const std::string name = tensor->id.path.substr(tensor->id.path.rfind('.') + 1);
    if (name == "labels" || name == "attention_mask" || name == "position_ids")
      found.push_back({name, batches.group(*tensor)});
  }
  return found;
}

/// Those that have one number for each position of the first input.
Others grids_of(std::span<const OtherInput> inputs, std::size_t cell, const Reading& reading,
                const Grid& first) {
  Others others;
  for (const auto& [name, groups] : inputs) {
    const auto assembly = assemble(groups[cell], reading.guess);
    if (!assembly || assembly->shape.size() != 2) continue;
    Grid grid(*assembly, reading.batch_dim);
    if (grid.rows == first.rows && grid.length == first.length)
      others.emplace(name, std::move(grid));
  }
  return others;
}

/// Some models mark padding with 1 or with a negative number, and what counts with 0. Such a mask
/// would leave only padding to compare, which has fewer different values than what it pads.
template <typename GridsOf>
bool is_zero_at_padding(std::size_t cells, GridsOf grids_of_cell) {
  constexpr std::int64_t kMostLooks = 1 << 16;
  std::set<double> kept;
  std::set<double> masked;
  std::int64_t looks = 0;
  for (std::size_t cell = 0; cell < cells && looks < kMostLooks; ++cell) {
    const auto [input, others] = grids_of_cell(cell);
    const auto mask = others.find("attention_mask");
    for (std::int64_t row = 0; mask != others.end() && row < input.rows && looks < kMostLooks;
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
void hash_other_input(const Tensor& tensor, Batches& batches, const Reading& reading) {
  const auto groups = batches.group({.shards = entering(tensor)});
  for (std::size_t cell = 0; cell < batches.cells.size(); ++cell) {
    const auto assembly = assemble(groups[cell], reading.guess);
    if (!assembly || std::ssize(assembly->shape) <= reading.batch_dim ||
        assembly->shape[static_cast<std::size_t>(reading.batch_dim)] != batches.cells[cell].rows)
      continue;
    const Grid grid(*assembly, reading.batch_dim);
    for (Sample& sample : std::ranges::equal_range(batches.samples, cell, {}, &Sample::cell)) {
      sample.rest =
          grid.take(sample.row, {0, grid.length}, is_floating(tensor.dtype()), sample.rest).hash;
    }
  }
}

Batches deal(const std::vector<Shard>& shards, const Reading& reading) {
  Batches batches;
  std::map<std::pair<int, int>, std::set<int>> cells;
  for (const Shard& shard : shards) {
    const int replica = reading.replica_of.at(shard.lane);
    cells[{shard.microbatch, replica}].insert(shard.lane);
    batches.replicas = std::max(batches.replicas, replica + 1);
  }
  for (const auto& [key, lanes] : cells) {
    for (const int lane : lanes) batches.cell_of[{lane, key.first}] = batches.cells.size();
    batches.cells.push_back({.microbatch = key.first, .lanes = {lanes.begin(), lanes.end()}});
  }
  for (const auto& [size, split] : reading.guess.factors) batches.slices *= split.cuts() ? size : 1;
  return batches;
}

}  // namespace

const Tensor* first_input(const Catalog& catalog) {
  if (catalog.calls().empty()) return nullptr;
  for (const Tensor* tensor : catalog.call(0).tensors) {
    const bool has_dims =
        tensor->missing().empty() && !tensor->shards.front().record->shape.empty();
    if (tensor->id.role == Role::input && has_dims && tensor->shards.front().stage == 0)
      return tensor;
  }
  return nullptr;
}

std::vector<std::vector<Shard>> Batches::group(const Tensor& tensor) const {
  std::vector<std::vector<Shard>> groups(cells.size());
  for (const Shard& shard : tensor.shards) {
    // A shard that belongs to no cell gets a group of its own, which nothing can be paired with.
    const auto found = cell_of.find({shard.lane, shard.microbatch});
    (found != cell_of.end() ? groups[found->second] : groups.emplace_back()).push_back(shard);
  }
  return groups;
}

std::vector<Reading> readings(const Catalog& catalog) {
  const auto shards = first_shards(catalog);
  const auto declared = declared_replicas(catalog, shards);
  std::vector dealings = {declared.value_or(replicas_by_content(shards))};
  const int lanes = static_cast<int>(dealings.front().size());
  if (first_input(catalog) == nullptr) return {{.replica_of = dealings.front()}};
  if (!declared) std::ranges::copy(possible_replicas(lanes), std::back_inserter(dealings));

  const Shape& local = shards.front().record->shape;
  std::vector<Reading> found;
  for (int batch_dim = 0; batch_dim < (local.size() > 1 ? 2 : 1); ++batch_dim) {
    for (const auto& replica_of : dealings) {
      const auto sharing = std::ranges::count_if(replica_of, [&](const auto& entry) {
        return entry.second == replica_of.begin()->second;
      });
      for (const Guess& coarse : coarse_guesses(static_cast<int>(sharing), local.size())) {
        for (Guess& guess : refinements(coarse, local, {.any_stride = true})) {
          const auto plain = [](const Guess::Factor& factor) {
            return factor.split.sections.empty();
          };
          if (std::ranges::all_of(guess.factors, plain))
            found.push_back({replica_of, std::move(guess), batch_dim});
        }
      }
    }
  }
  return found;
}

std::optional<Contents> read_samples(const Catalog& catalog, const Reading& reading) {
  const auto shards = first_shards(catalog);
  const auto placed = [&](const Shard& shard) { return reading.replica_of.contains(shard.lane); };
  if (!std::ranges::all_of(shards, placed)) return std::nullopt;
  Contents contents{.batches = deal(shards, reading)};
  const Tensor* first = first_input(catalog);
  const auto groups = contents.batches.group({.shards = shards});
  const auto others = first != nullptr ? labels_and_masks(catalog, *first, contents.batches)
                                       : std::vector<OtherInput>();
  std::vector<Assembly> inputs;
  std::int64_t rows = 0;
  for (std::size_t cell = 0; cell < groups.size(); ++cell) {
    if (first == nullptr) {  // Then only their order can pair the microbatches.
      contents.batches.samples.push_back({.cell = cell});
      contents.values.emplace_back();
      continue;
    }
    auto assembly = assemble(groups[cell], reading.guess);
    if (!assembly || std::ssize(assembly->shape) <= reading.batch_dim) return std::nullopt;
    rows +=
        std::min(assembly->shape[static_cast<std::size_t>(reading.batch_dim)], kMostSamples + 1);
    inputs.push_back(std::move(*assembly));
  }
  const bool by_row = rows <= kMostSamples;
  const auto grid_of = [&](std::size_t cell) {
    const Grid input = by_row ? Grid(inputs[cell], reading.batch_dim) : Grid(inputs[cell]);
    return std::pair(input, by_row ? grids_of(others, cell, reading, input) : Others());
  };
  const bool masks_padding = is_zero_at_padding(inputs.size(), grid_of);
  for (std::size_t cell = 0; cell < inputs.size(); ++cell) {
    auto [input, beside] = grid_of(cell);
    if (!masks_padding) beside.erase("attention_mask");
    add_samples(contents, cell, input, beside, is_floating(first->dtype()));
  }
  std::set<std::uint64_t> keys;
  for (const Sample& sample : contents.batches.samples) keys.insert(sample.key);
  if (first != nullptr && keys.size() < contents.batches.samples.size()) {
    for (const Tensor* tensor : inputs_beside(catalog, *first))
      hash_other_input(*tensor, contents.batches, reading);
  }
  return contents;
}

}  // namespace ttrace
