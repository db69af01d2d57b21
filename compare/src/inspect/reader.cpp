#include "ttrace/reader.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <utility>

#include "inspect/whole_tensor.h"
#include "judged_runs.h"
#include "ttrace/trace.h"

namespace ttrace {
namespace {

constexpr std::size_t kMaxSuggested = 6;
constexpr const char* kInferAdvice = "open the trace with reference= to infer its layouts";

std::size_t choose(std::optional<int> wanted, std::size_t count, const std::string& what,
                   Problem if_open) {
  if (!wanted && count > 1) throw Error(std::move(if_open));
  if (wanted.value_or(0) < 0 || std::cmp_greater_equal(wanted.value_or(0), count)) {
    throw Error(fmt::format("there is no {} {}", what, wanted.value_or(0)),
                {fmt::format("there are {}", count)}, "count from 0");
  }
  return static_cast<std::size_t>(wanted.value_or(0));
}

/// The names that share the longest start with one that is not there.
std::vector<std::string> nearest_names(const std::vector<std::string>& names,
                                       const std::string& name) {
  const auto shared = [&](const std::string& other) {
    return std::ranges::mismatch(name, other).in1 - name.begin();
  };
  auto nearest = names;
  std::ranges::stable_sort(nearest, std::greater(), shared);
  nearest.resize(std::min(nearest.size(), kMaxSuggested));
  return nearest;
}

/// A tensor that is not compared on its own has the layout of its parameter or buffer.
const Tensor* laid_out_as(const RunGraph& graph, const Tensor* tensor) {
  if (tensor->id.role != Role::start_state && tensor->id.role != Role::final_value) return tensor;
  for (const Role role : {Role::master, Role::weight, Role::buffer}) {
    if (const Tensor* found = graph.find(tensor->id, role)) return found;
  }
  return tensor;
}

}  // namespace

class TraceReader::State {
 public:
  State(const std::filesystem::path& trace, const std::optional<std::filesystem::path>& reference,
        Rules rules)
      : trace_(trace),
        reference_(reference ? std::optional(Trace(*reference)) : std::nullopt),
        rules_(std::move(rules)) {}

  [[nodiscard]] const Trace& trace() const { return trace_; }

  /// Without a reference, the trace stands on both sides.
  const Correspondence& runs(int step) {
    if (reference_) return judged(step).runs;
    if (!alone_.contains(step))
      alone_.emplace(step, pair_files(open(trace_, step), open(trace_, step), rules_));
    return alone_.at(step);
  }

  WholeTensor read(const Query& query, const Tensor& tensor) {
    if (const auto why = tensor.missing(); !why.empty())
      throw Error(query.name + " was not captured", {why}, "read another tensor");
    const Correspondence& both = runs(query.step);
    const auto partner = std::ranges::find(both.partners, laid_out_as(both.candidate, &tensor));
    const bool inferred = reference_ && partner != both.partners.end();
    const Alignment alignment =
        inferred ? infer(judged(query.step),
                         static_cast<std::size_t>(partner - both.partners.begin()), tensor)
                 : declared(both, tensor, query);

    // What does not depend on the microbatch, or is reduced over them, is there only once.
    const std::size_t parts = alignment.reference.size();
    const std::size_t part = choose(
        query.microbatch, parts, "microbatch",
        {fmt::format("{} comes in {} microbatches", query.name, parts), {}, "pass microbatch="});
    const std::size_t copies = most_replicas(alignment.candidate);
    const std::size_t replica = choose(
        query.replica, copies, "replica",
        {fmt::format("the ranks hold {} different copies of {}", copies, query.name),
         {inferred ? "they should be replicas"
                   : "they are shards whose layout is not declared, or replicas that differ"},
         inferred ? "pass replica= to read one"
                  : fmt::format("{}, or pass replica= to read one", kInferAdvice)});
    const bool widened = query.widen_bfloat16 && tensor.dtype() == DType::bf16;
    return build_whole(alignment, part, replica, widened ? DType::f32 : tensor.dtype());
  }

 private:
  static bool has(const Trace& trace, int number) {
    return std::ranges::count(trace.steps(), number) > 0;
  }

  static std::vector<TraceFile> open(const Trace& trace, int number) {
    if (!has(trace, number)) {
      throw Error(fmt::format("{} lacks step {}", trace.folder().string(), number),
                  {fmt::format("it has step {}", fmt::join(trace.steps(), ", "))},
                  "choose one of those");
    }
    auto files = trace.open(number);
    for (const TraceFile& file : files) file.verify();
    return files;
  }

  const JudgedRuns& judged(int step) {
    if (!judged_.contains(step)) {
      auto paired = pair_files(open(reference_.value(), step), open(trace_, step), rules_);
      // Earlier steps know the layouts that later ones, after a fault, no longer show.
      const bool follows = has(trace_, step - 1) && has(*reference_, step - 1);
      judged_.try_emplace(step, std::move(paired), model_, follows ? &judged(step - 1) : nullptr,
                          JudgeOptions{.all_layouts = true}, executor_);
    }
    return judged_.at(step);
  }

  Alignment infer(const JudgedRuns& judged, std::size_t index, const Tensor& tensor) {
    const TensorResult& result = judged.results.all[index];
    if (is_activation(tensor.id.role) && result.comparison) {
      const Aligner aligner(judged.runs, judged.results.layouts, executor_);
      if (auto alignment = aligner.align(result.pair, result.layout()))
        return std::move(*alignment);
    } else if (result.comparison) {
      // A parameter keeps its own padding.
      if (const auto own = assemble(tensor.shards, result.layout().candidate))
        return Alignment::of(*own, *own);
    }
    throw NotAligned{tensor.id, result.reason};
  }

  static Alignment declared(const Correspondence& runs, const Tensor& tensor, const Query& query) {
    const bool activation = is_activation(tensor.id.role);
    if (!activation && !query.replica) refuse_equal_shards(runs.candidate, tensor, query);
    Alignment alignment;
    for (const auto& shards :
         activation ? runs.samples.candidate.group(tensor) : std::vector(1, tensor.shards)) {
      const auto assembly = shards.empty() ? Assembly{.shape = {0}} : assemble(shards, {});
      if (!assembly) {
        throw Error(fmt::format("cannot put {} together", query.name),
                    {"its shards do not make up a whole in the layout that is declared"},
                    kInferAdvice);
      }
      const std::size_t part = alignment.candidate.size();
      alignment.links.push_back({part, part, {common_box(assembly->shape, assembly->shape)}});
      alignment.candidate.push_back(*assembly);
    }
    alignment.reference = alignment.candidate;
    return alignment;
  }

  /// The shards of a zero bias look like replicas, but those of its gradient do not.
  static void refuse_equal_shards(const RunGraph& graph, const Tensor& tensor, const Query& query) {
    const auto copies = [](const Tensor* some) {
      const bool stored = some != nullptr && some->missing().empty();
      const auto assembly = stored ? assemble(some->shards, {}) : std::nullopt;
      return assembly ? assembly->replica_count() : 1;
    };
    if (copies(&tensor) > 1 || copies(graph.find(tensor.id, Role::gradient)) == 1) return;
    throw Error(fmt::format("cannot tell whether {} is sharded", query.name),
                {"the ranks hold equal values, but different gradients"},
                fmt::format("{}, or pass replica=0 to read one rank's", kInferAdvice));
  }

  Trace trace_;
  std::optional<Trace> reference_;
  Rules rules_;
  NoiseModel model_;
  Executor executor_{1};
  std::map<int, Correspondence> alone_;
  std::map<int, JudgedRuns> judged_;
};

TraceReader::TraceReader(const std::filesystem::path& trace,
                         const std::optional<std::filesystem::path>& reference, Rules rules)
    : state_(std::make_unique<State>(trace, reference, std::move(rules))) {}

TraceReader::~TraceReader() = default;

std::vector<int> TraceReader::steps() const { return state_->trace().steps(); }

std::vector<std::string> TraceReader::names(int step, const std::string& pattern) {
  std::vector<std::string> found;
  for (const Tensor* tensor : state_->runs(step).candidate.tensors()) {
    if (pattern.empty() || selects(pattern, tensor->id)) found.push_back(to_string(tensor->id));
  }
  return found;
}

int TraceReader::microbatches(int step) {
  return static_cast<int>(state_->runs(step).samples.reference.microbatches.size());
}

WholeTensor TraceReader::read(const Query& query) {
  for (const Tensor& tensor : state_->runs(query.step).candidate.all_tensors()) {
    if (!tensor.shards.empty() && to_string(tensor.id) == query.name)
      return state_->read(query, tensor);
  }
  throw Error(fmt::format("step {} of {} has no tensor '{}'", query.step,
                          state_->trace().folder().string(), query.name),
              {fmt::format("the nearest are {}",
                           fmt::join(nearest_names(names(query.step, ""), query.name), ", "))},
              "names() and `ttrace show` list them all");
}

}  // namespace ttrace
