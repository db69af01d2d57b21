#include "step.h"

#include <string>

#include "ttrace/trace.h"
#include "values.h"

namespace ttrace::bench {
namespace {

/// Moves about two thirds of the elements to a neighbouring BF16 number.
constexpr float kRoundOff = 1.0F / 128;
constexpr float kFault = 0.75F;

enum class Cut : std::uint8_t { none, first, last };

struct Part {
  Shape shape;
  std::vector<std::uint16_t> values;
};

struct Activation {
  Part forward;
  Part backward;
};

class RankStep {
 public:
  RankStep(const std::filesystem::path& folder, const Job& job, int step, int rank)
      : job_(job),
        step_(step),
        rank_(rank),
        tp_{"tp", rank % job.tp, job.tp},
        dp_{"dp", rank / job.tp % job.dp, job.dp},
        pp_{"pp", rank / job.tp / job.dp, job.pp},
        stream_(job.sequence_parallel ? Cut::first : Cut::none),
        writer_(step_path(folder, step, rank)) {}

  void write() {
    for (microbatch_ = 0; microbatch_ < job_.microbatches; ++microbatch_) model();
    writer_.commit({.run_id = job_.round_off ? "generated-candidate" : "generated-reference",
                    .step = step_,
                    .rank = rank_,
                    .world_size = job_.ranks(),
                    .axes = {pp_, dp_, tp_},
                    .facts = {{"stage:0", std::to_string(pp_.index)}}},
                   calls_);
  }

 private:
  void model() {
    const Slice layers = share(job_.layers, pp_);
    spoiled_ = job_.fault && layers.begin > job_.layers / 2;
    enter("", "GPTModel");
    add_tokens("input_ids");
    Activation x = activation("stream" + std::to_string(layers.begin), job_.hidden, stream_);
    if (pp_.index == 0) {
      enter("embedding", "VocabParallelEmbedding");
      add_tokens("input_");
      add_parameter({job_.vocabulary, job_.hidden}, Cut::first);
      leave(x);
    }
    enter("decoder", "TransformerBlock", &x);
    for (auto index = layers.begin; index < layers.end; ++index) x = layer(index, x);
    leave(x);
    if (pp_.index == pp_.size - 1) {
      leaf("output_layer", x, {job_.vocabulary, job_.hidden}, Cut::first, Cut::last);
      x = activation("loss", 1, Cut::none);
    }
    leave(x);
  }

  Activation layer(std::int64_t index, const Activation& x) {
    const std::int64_t hidden = job_.hidden;
    const std::string name = "decoder.layers." + std::to_string(index);
    enter(name, "TransformerLayer", &x);
    Activation y = leaf(name + ".input_layernorm", x, {hidden}, Cut::none, stream_);
    const std::string attention = name + ".self_attention";
    enter(attention, "SelfAttention", &y);
    leaf(attention + ".linear_qkv", y, {3 * hidden, hidden}, Cut::first, Cut::last);
    enter(attention + ".core_attention", "DotProductAttention");
    for (const std::string path : {"query", "key", "value"})
      add_input(path, activation(attention + path, hidden, Cut::last));
    y = activation(attention, hidden, Cut::last);
    leave(y);
    leave(leaf(attention + ".linear_proj", y, {hidden, hidden}, Cut::last, stream_));

    y = activation(name, hidden, stream_);
    y = leaf(name + ".pre_mlp_layernorm", y, {hidden}, Cut::none, stream_);
    enter(name + ".mlp", "MLP", &y);
    leaf(name + ".mlp.linear_fc1", y, {4 * hidden, hidden}, Cut::first, Cut::last);
    y = activation(name + ".gelu", 4 * hidden, Cut::last);
    spoiled_ = job_.fault && index >= job_.layers / 2;
    leave(leaf(name + ".mlp.linear_fc2", y, {hidden, 4 * hidden}, Cut::last, stream_));
    y = activation("stream" + std::to_string(index + 1), hidden, stream_);
    leave(y);
    return y;
  }

  /// A linear or a norm.
  Activation leaf(const std::string& name, const Activation& x, const Shape& weight, Cut weight_cut,
                  Cut output_cut) {
    enter(name, weight.size() == 1 ? "LayerNorm" : "Linear", &x);
    add_parameter(weight, weight_cut);
    Activation y = activation(name, weight.front(), output_cut);
    leave(y);
    return y;
  }

  static Slice share(std::int64_t extent, const Coordinate& at, bool cut = true) {
    return cut ? Slice{extent * at.index / at.size, extent * (at.index + 1) / at.size}
               : Slice{0, extent};
  }

  [[nodiscard]] RandomMatrix matrix(const std::string& name, Role role, float size) const {
    const std::uint64_t seed = checksum(std::as_bytes(std::span(name)), static_cast<int>(role));
    if (role == Role::weight) return {seed, size, job_.round_off && step_ > 0 ? kRoundOff : 0};
    const bool wrong = role == Role::output ? spoiled_ : job_.fault;
    return {mix(seed, step_), size, wrong ? kFault : (job_.round_off ? kRoundOff : 0)};
  }

  /// Microbatches are dealt to the replicas in turn.
  [[nodiscard]] std::int64_t sample(int row) const {
    return (((std::int64_t{microbatch_} * job_.dp) + dp_.index) * job_.batch) + row;
  }

  /// Of shape [sequence, batch, width].
  [[nodiscard]] Activation activation(const std::string& name, std::int64_t width, Cut cut) const {
    const Slice positions = share(job_.sequence, tp_, cut == Cut::first);
    const Slice columns = share(width, tp_, cut == Cut::last);
    const auto part = [&](const RandomMatrix& whole) {
      Part made{{positions.size(), job_.batch, columns.size()}};
      made.values.reserve(element_count(made.shape));
      for (auto position = positions.begin; position < positions.end; ++position) {
        for (int row = 0; row < job_.batch; ++row)
          whole.append((sample(row) * job_.sequence) + position, columns, made.values);
      }
      return made;
    };
    // Each replica's loss is the mean over its own samples only.
    return {part(matrix(name, Role::output, 2)),
            part(matrix(name, Role::output_grad, 1e-3F * static_cast<float>(job_.dp)))};
  }

  void add_parameter(const Shape& whole, Cut cut) {
    if (microbatch_ > 0) return;
    const std::string& module = calls_[open_].module;
    const Slice rows = share(whole.size() == 1 ? 1 : whole.front(), tp_, cut == Cut::first);
    const Slice columns = share(whole.back(), tp_, cut == Cut::last);
    Record record{.id = {.module = module, .path = "weight"}, .dtype = DType::bf16};
    record.shape = whole.size() == 1 ? whole : Shape{rows.size(), columns.size()};
    if (cut != Cut::none && job_.tp > 1)
      record.layout = {{tp_, {Split::Kind::sliced, cut == Cut::first ? 0 : 1}}};
    for (const Role role : {Role::weight, Role::gradient}) {
      // Weights grow a little with every step.
      const RandomMatrix values = matrix(module, role, 0.05F + (1e-3F * static_cast<float>(step_)));
      scratch_.clear();
      for (auto row = rows.begin; row < rows.end; ++row) values.append(row, columns, scratch_);
      record.id.role = role;
      writer_.add(record, std::as_bytes(std::span(scratch_)).data());
    }
  }

  void add_tokens(const std::string& path) {
    std::vector<std::int64_t> tokens;
    for (int row = 0; row < job_.batch; ++row) {
      const std::uint64_t seed = mix(mix(0, step_), sample(row));
      for (int position = 0; position < job_.sequence; ++position)
        tokens.push_back(static_cast<std::int64_t>(mix(seed, position) % job_.vocabulary));
    }
    writer_.add(record(Role::input, path, DType::i64, {job_.batch, job_.sequence}),
                std::as_bytes(std::span(tokens)).data());
  }

  [[nodiscard]] Record record(Role role, const std::string& path, DType dtype, Shape shape) const {
    return {.id = {.module = calls_[open_].module, .role = role, .path = path},
            .call_row = open_,
            .dtype = dtype,
            .shape = std::move(shape)};
  }

  void add(Role role, const std::string& path, const Part& part) {
    writer_.add(record(role, path, DType::bf16, part.shape),
                std::as_bytes(std::span(part.values)).data());
  }

  void add_input(const std::string& path, const Activation& input) {
    add(Role::input, path, input.forward);
    add(Role::input_grad, path, input.backward);
  }

  void enter(const std::string& module, const std::string& type,
             const Activation* input = nullptr) {
    calls_.push_back({module, type, 0, microbatch_, 0, open_, false, clock_++});
    open_ = static_cast<int>(calls_.size()) - 1;
    if (input != nullptr) add_input("hidden_states", *input);
  }

  void leave(const Activation& output) {
    add(Role::output, "", output.forward);
    add(Role::output_grad, "", output.backward);
    calls_[open_].left = clock_++;
    open_ = calls_[open_].parent;
  }

  Job job_;
  int step_;
  int rank_;
  Coordinate tp_;
  Coordinate dp_;
  Coordinate pp_;
  Cut stream_;
  FileWriter writer_;
  std::vector<Call> calls_;
  std::vector<std::uint16_t> scratch_;
  int microbatch_ = 0;
  int open_ = -1;  ///< The row of the innermost call that has not returned.
  std::int64_t clock_ = 0;
  bool spoiled_ = false;
};

}  // namespace

Job Job::reference() const {
  Job whole = *this;
  whole.batch = batch * microbatches * dp;
  whole.microbatches = whole.tp = whole.dp = whole.pp = 1;
  whole.round_off = whole.fault = false;
  return whole;
}

void write_step(const std::filesystem::path& folder, const Job& job, int step, int rank) {
  RankStep(folder, job, step, rank).write();
}

}  // namespace ttrace::bench
