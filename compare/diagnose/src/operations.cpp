

#include <algorithm>
#include <ranges>

#include "diagnose/diagnose.h"
#include "graph/pipeline.h"

namespace ttrace {
namespace {

/// How the call of a child module is listed among its parent's ops.
constexpr std::string_view kCallPrefix = "call ";

/// One op, over all ranks and microbatches. The tensors are by position.
struct Op {
  std::string name;
  std::string line;
  std::map<int, Tensor> inputs;
  std::map<int, Tensor> outputs;

  [[nodiscard]] bool is_collective() const {
    return name.find("::") == std::string::npos && !name.starts_with(kCallPrefix);
  }
};

/// A module's ops in order. Ranks may branch apart, so an op is known by its name, its line, and
/// how often that pair came before.
std::deque<Op> read_ops(std::span<const TraceFile> files, const Rules& rules,
                        const std::string& module, bool backward) {
  const Pipeline pipeline = find_pipeline(files);
  const std::string wanted = join_name(module, backward ? kBackwardOpModule : kOpModule);
  std::deque<Op> ops;
  std::map<std::pair<std::string, int>, Op*> known;
  for (const TraceFile& file : files) {
    std::map<std::pair<std::string, int>, int> counts;
    std::map<int, Op*> by_row;
    for (std::size_t row = 0; row < file.calls().size(); ++row) {
      const Call& call = file.calls()[row];
      if (!is_op(call.module) || rules.rename(call.module) != wanted) continue;
      Op*& op = known[{call.type, counts[{call.type, call.microbatch}]++}];
      const auto end = call.type.find('\n');
      if (op == nullptr)
        op = &ops.emplace_back(Op{call.type.substr(0, end), call.type.substr(end + 1)});
      by_row[static_cast<int>(row)] = op;
    }
    const int rank = file.header().rank;
    for (const RecordView& record : file.records()) {
      if (!by_row.contains(record.call_row)) continue;
      Op& op = *by_row[record.call_row];
      const int position = static_cast<int>(std::strtol(record.id.path.c_str(), nullptr, 10));
      Tensor& tensor = (record.id.role == Role::input ? op.inputs : op.outputs)[position];
      tensor.id = {.step = record.id.step,
                   .module = wanted,
                   .role = backward ? Role::input_grad : Role::output};
      tensor.shards.push_back({&record, &file, nullptr, rank, 0,
                               pipeline.stage_rank_of.at(static_cast<std::size_t>(rank)),
                               file.calls()[static_cast<std::size_t>(record.call_row)].microbatch});
    }
  }
  return ops;
}

std::string_view storage_of(const Shard& shard) {
  return std::string_view(shard.record->id.path).substr(shard.record->id.path.find('@') + 1);
}

/// Whether every shard of `a` has one in `b` that is `same`.
template <typename Same>
bool each_shard(const Tensor& a, const Tensor& b, Same same) {
  return std::ranges::all_of(a.shards, [&](const Shard& ours) {
    return std::ranges::any_of(b.shards, [&](const Shard& theirs) {
      return ours.rank == theirs.rank && ours.microbatch == theirs.microbatch && same(ours, theirs);
    });
  });
}

/// The two runs' lists of ops differ, so an op is right if the reference has its result anywhere.
/// From the wrong tensor, this follows the data back through results that the reference lacks.
class Locator {
 public:
  Locator(const CheckInput& in, const TensorResult& failed, std::deque<Op> reference,
          std::deque<Op> candidate)
      : in_(in),
        failed_(failed),
        reference_(std::move(reference)),
        candidate_(std::move(candidate)) {}

  std::optional<Operation> locate() {
    const auto last = producer(*failed_.pair.candidate, candidate_.size(), false);
    if (!last) return consumer();
    if (reference_.empty()) return std::nullopt;
    visit(*last);
    // Where the reference runs the same op, it has the same inputs and should have the same result.
    const auto shared = std::ranges::find_if(sources_, [&](std::size_t i) {
      return std::ranges::count(reference_, candidate_[i].name, &Op::name) > 0 &&
             computes(candidate_[i]);
    });
    const auto computing =
        std::ranges::find_if(sources_, [&](std::size_t i) { return computes(candidate_[i]); });
    const auto chosen = shared != sources_.end()      ? shared
                        : computing != sources_.end() ? computing
                                                      : sources_.begin();
    const Op& op = candidate_[*chosen];
    Operation operation{.name = op.name, .line = op.line};
    for (const Op& other : candidate_) {
      if (other.is_collective() && std::ranges::count(operation.collectives, other.name) == 0) {
        operation.collectives.push_back(other.name);
      }
    }
    return operation;
  }

 private:
  /// No op makes an input that is only handed on, or that another rank sent.
  [[nodiscard]] std::optional<Operation> consumer() const {
    const TensorId& id = failed_.pair.candidate->shards.front().record->id;
    const auto call =
        std::ranges::find(candidate_, std::string(kCallPrefix) + id.module, &Op::name);
    if (id.role != Role::input || call == candidate_.end()) return std::nullopt;
    return Operation{.name = call->name, .line = call->line};
  }

  /// A view or a reshape that the reference does not need is seldom the fault.
  static bool computes(const Op& op) {
    return op.is_collective() || std::ranges::any_of(op.outputs, [&](const auto& output) {
             return op.name.ends_with('_') ||
                    std::ranges::none_of(op.inputs, [&](const auto& input) {
                      return storage_of(input.second.shards.front()) ==
                             storage_of(output.second.shards.front());
                    });
           });
  }

  /// The last op before `end` that gave these values, or else that wrote to their storage.
  [[nodiscard]] std::optional<std::size_t> producer(const Tensor& tensor, std::size_t end,
                                                    bool has_storage) const {
    const auto equal = [](const Shard& a, const Shard& b) {
      return a.record->checksum == b.record->checksum;
    };
    const auto aliased = [](const Shard& a, const Shard& b) {
      return storage_of(a) == storage_of(b);
    };
    for (std::size_t i = end; i-- > 0;) {
      for (const auto& [position, output] : candidate_[i].outputs) {
        if (output.missing().empty() && each_shard(tensor, output, equal)) return i;
      }
    }
    for (std::size_t i = end; i-- > 0;) {
      const Op& op = candidate_[i];
      if (!op.is_collective() && !op.name.ends_with('_')) continue;
      for (const auto& [position, output] : op.outputs) {
        if (!has_storage || each_shard(tensor, output, aliased)) return i;
      }
    }
    return std::nullopt;
  }

  bool in_reference(const Tensor& tensor) {
    if (!tensor.missing().empty()) return false;

    std::set<std::pair<std::uint64_t, Shape>> tried;
    for (const Op& op : reference_) {
      for (const auto* tensors : {&op.outputs, &op.inputs}) {
        for (const auto& [position, other] : *tensors) {
          const RecordView& first = *other.shards.front().record;
          // A module that caches its result computes it in one microbatch only.
          if (other.shards.size() < tensor.shards.size() && other.shards.size() == 1 &&
              std::ranges::all_of(tensor.shards, [&](const Shard& shard) {
                return shard.record->checksum == first.checksum;
              }))
            return true;
          if (!other.missing().empty() || !tried.emplace(first.checksum, first.shape).second)
            continue;
          // What the backward pass saved in the forward one carries no factor.
          for (const double scale : std::set{failed_.pair.options.scale, 1.0}) {
            const TensorPair pair{
                &other, &tensor, {.scale = scale}, failed_.pair.tolerance, failed_.pair.rows};
            if (passes(in_.aligner.search(pair, Search::likely))) return true;
          }
        }
      }
    }
    return false;
  }

  void visit(std::size_t index) {
    if (!visited_.insert(index).second) return;
    bool inherited = false;
    for (const auto& [position, input] : candidate_[index].inputs) {
      const auto from = producer(input, index, true);
      if (!from || (!visited_.contains(*from) && in_reference(input))) continue;
      inherited = true;
      visit(*from);
    }
    if (!inherited) sources_.insert(index);
  }

  const CheckInput& in_;
  const TensorResult& failed_;
  std::deque<Op> reference_;
  std::deque<Op> candidate_;
  std::set<std::size_t> visited_;
  std::set<std::size_t> sources_;  ///< Ops whose inputs are right and whose results are not.
};

}  // namespace

std::vector<Finding> with_operations(const CheckInput& in, std::span<const TraceFile> reference,
                                     std::vector<Finding> findings) {
  std::vector<Finding> kept;
  for (Finding& finding : findings) {
    const TensorResult* failed = finding.tensor ? in.results.find(*finding.tensor) : nullptr;
    if (failed != nullptr && failed->status == Status::failed && is_activation(failed->id().role)) {
      const bool backward = is_backward(failed->id().role);
      finding.operation =
          Locator(in, *failed, read_ops(reference, {}, finding.module, backward),
                  read_ops(in.candidate.files(), in.runs.rules, finding.module, backward))
              .locate();
    }
    const auto same = std::ranges::find_if(kept, [&](const Finding& other) {
      return finding.operation && other.operation && !other.operation->line.empty() &&
             other.operation->line == finding.operation->line && other.phase == finding.phase;
    });
    if (same == kept.end()) {
      kept.push_back(std::move(finding));
      continue;
    }
    same->tensors += finding.tensors;
    same->evidence.push_back(Evidence{"same-line", {{"subject", finding.subject}}});
  }
  return kept;
}

}  // namespace ttrace
