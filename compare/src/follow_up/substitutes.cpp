#include <algorithm>
#include <memory>

#include "judged_runs.h"
#include "ttrace/compare.h"
#include "ttrace/difference.h"
#include "ttrace/trace.h"

namespace ttrace {
namespace {

/// Rows that are paired by their content come in another order once the routing has changed.
bool is_wanted(const TensorResult& result, Substitution what) {
  const TensorId& id = result.id();
  if (!result.comparison || result.pair.rows != nullptr || result.pair.is_sketched()) return false;
  if (id.module.ends_with(kTopkModule) && id.role == Role::output) return true;
  return what == Substitution::activations && result.can_be_substituted();
}

/// The reference's values in the shape of one of the candidate's shards. What the reference lacks,
/// such as padding, stays as it was.
std::vector<double> reshard(const Alignment& alignment, std::size_t part, const Tile& tile,
                            double scale) {
  const Term& term = tile.replicas.front().terms.front();
  std::vector<double> values(static_cast<std::size_t>(tile.flat.size()));
  widen(term.shard.values(), values);
  for (const auto& link : alignment.links) {
    if (link.candidate != part) continue;
    for (const Tile& source : alignment.reference[link.reference].tiles) {
      alignment.visit(link, source, tile, [&](const ElementRun& run) {
        const auto target = std::span(values).subspan(run.candidate - tile.flat.begin, run.size);
        source.replicas.front().read(run.reference, 1 / (scale * term.weight), target);
      });
    }
  }
  return values;
}

/// A recomputation gets what its first pass got.
void write_shard(FileWriter& file, const Tensor& tensor, const Shard& shard,
                 std::span<const double> values) {
  const auto bytes = narrow(values, shard.record->dtype);
  file.add(shard.record->record(), bytes.data());
  for (const Shard& again : tensor.recomputed) {
    const bool same = again.rank == shard.rank && again.microbatch == shard.microbatch &&
                      again.record->shape == shard.record->shape &&
                      again.record->dtype == shard.record->dtype;
    if (same) file.add(again.record->record(), bytes.data());
  }
}

/// `files` are by rank.
void write_tensor(std::deque<FileWriter>& files, const TensorPair& pair,
                  const Alignment& alignment) {
  for (std::size_t part = 0; part < alignment.candidate.size(); ++part) {
    for (const Tile& tile : alignment.candidate[part].tiles) {
      // The reference does not say how a sum is to be shared out.
      if (tile.replicas.front().terms.size() > 1) continue;
      const auto values = reshard(alignment, part, tile, pair.options.scale);
      for (const ShardSum& replica : tile.replicas) {
        for (const Shard& holder : replica.holders)
          write_shard(files.at(holder.rank), *pair.candidate, holder, values);
      }
    }
  }
}

/// What the reference's step began with in the place of a tensor of the optimizer.
std::optional<Assembly> starting_values(const JudgedRuns& step, const JudgedRuns* before,
                                        const TensorResult& result) {
  const RunGraph& reference = step.runs.reference;
  const auto whole = [&](const Tensor* tensor) {
    const bool has_values = tensor != nullptr && tensor->missing().empty();
    return has_values ? assemble(tensor->shards, result.layout().reference) : std::nullopt;
  };
  TensorId id = result.id();
  if (id.role == Role::master) {
    const auto after = whole(&result.tensor());
    const auto update = whole(reference.find(id, Role::update));
    return after && update ? merge(std::array{*after, *update}, std::array{1.0, -1.0})
                           : std::nullopt;
  }
  id.role = Role::start_state;
  if (reference.info().has_start_state || before == nullptr) return whole(reference.find(id));
  id = result.id();
  --id.step;
  return whole(before->runs.reference.find(id));
}

/// Lets the candidate start the step from the reference's weights, buffers and optimizer state.
/// Each is cut as the candidate's was at the end of the step, when FSDP has sharded its weights
/// again.
void write_start(std::deque<FileWriter>& files, const JudgedRuns& step, const JudgedRuns* before,
                 const Aligner& aligner) {
  for (const TensorResult& result : step.results.all) {
    const Role role = result.id().role;
    const bool of_model = role == Role::weight || role == Role::buffer;
    if (!result.comparison || (!of_model && role != Role::master && role != Role::state)) continue;
    TensorPair pair = result.pair;
    if (of_model) pair.candidate = step.runs.candidate.find(result.id(), Role::final_value);
    if (pair.candidate == nullptr || !pair.candidate->missing().empty() ||
        size_of(pair.candidate->dtype()) == 1)
      continue;
    auto alignment = aligner.align(pair, result.layout());
    if (alignment && !of_model) {
      auto start = starting_values(step, before, result);
      if (!start || start->shape != alignment->reference.front().shape) continue;
      alignment->reference.front() = std::move(*start);
    }
    if (alignment) write_tensor(files, pair, *alignment);
  }
}

}  // namespace

void plan_substitutes(const std::filesystem::path& reference, const std::filesystem::path& earlier,
                      const Rules& rules, Substitution what, const std::filesystem::path& folder) {
  const Trace ours(reference);
  const Trace theirs(earlier);
  const NoiseModel model;
  const JudgeOptions options{
      .isolated = theirs.run() && theirs.run()->substitution == Substitution::activations,
      .all_layouts = true};
  std::filesystem::create_directories(folder);
  Executor executor(0);
  std::unique_ptr<JudgedRuns> judged;
  for (const int step : theirs.steps()) {
    if (std::ranges::count(ours.steps(), step) == 0) continue;
    const auto before = std::move(judged);
    judged = std::make_unique<JudgedRuns>(pair_files(ours.open(step), theirs.open(step), rules),
                                          model, before.get(), options, executor);
    if (what == Substitution::activations &&
        (judged->runs.reference.has_sketches() || judged->runs.candidate.has_sketches())) {
      throw Error("a run in isolation needs whole tensors, and not sketches", {},
                  "record both runs without --sketch");
    }
    const Aligner aligner(judged->runs, judged->results.layouts, executor);
    std::deque<FileWriter> files;
    for (const int rank : judged->runs.candidate.ranks())
      files.emplace_back(step_path(folder, step, rank));
    for (const TensorResult& result : judged->results.all) {
      if (!is_wanted(result, what)) continue;
      if (const auto alignment = aligner.align(result.pair, result.layout()))
        write_tensor(files, result.pair, *alignment);
    }
    if (what == Substitution::activations && step > 0)
      write_start(files, *judged, before.get(), aligner);
    for (const TraceFile& file : judged->runs.candidate.files())
      files.at(file.header().rank).commit(file.header(), file.calls());
  }
}

}  // namespace ttrace
