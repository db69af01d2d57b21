#include "verdict/exemptions.h"

namespace ttrace {
namespace {

/// A loss, or a few of them, can match whatever went before.
constexpr std::int64_t kMinBorderElements = 8;

/// The nearest call, from this one outwards, whose boundary was compared, if that matches.
const CallNode* matching_enclosure(const CheckInput& in, int call, bool backward) {
  for (; call >= 0; call = in.reference.call(call).parent) {
    bool seen = false;
    for (const Tensor* tensor : in.reference.call(call).tensors) {
      if (backward ? !is_backward(tensor->id.role) : tensor->id.role != Role::output) continue;
      const Status status = in.results.all[tensor->index].status;
      if (status == Status::failed) return nullptr;
      seen |=
          status == Status::matched && element_count(tensor->shard_shape()) >= kMinBorderElements;
    }
    if (seen) return &in.reference.call(call);
  }
  return nullptr;
}

bool all_gradients_match(const TensorResults& results) {
  bool seen = false;
  for (const TensorResult& result : results.all) {
    if (result.id().role != Role::gradient || result.status == Status::excused) continue;
    if (result.status != Status::matched) return false;
    seen = true;
  }
  return seen;
}

/// Whether the two runs' indices of a batch's rows are the same but for where each microbatch
/// starts to count, as those of a graph's nodes are.
bool is_renumbering(const CheckInput& in, const Alignment& alignment) {
  using Index = std::pair<std::size_t, double>;  // With its microbatch.
  std::map<Index, Index> theirs_of;
  std::map<Index, Index> ours_of;
  bool holds = true;
  for (const auto& link : alignment.links) {
    const auto& ours = alignment.reference[link.reference].tiles;
    const auto& theirs = alignment.candidate[link.candidate].tiles;
    if (ours.size() != 1 || theirs.size() != 1 || theirs.front().replicas.size() != 1) return false;
    const auto is_row = [](const Batches& batches, const Index& index) {
      return index.second >= 0 &&
             index.second < static_cast<double>(batches.microbatches[index.first].rows);
    };
    alignment.visit(link, ours.front(), theirs.front(), [&](const ElementRun& run) {
      for (std::int64_t i = 0; i < run.size && holds; ++i) {
        Index r{link.reference, 0};
        Index c{link.candidate, 0};
        ours.front().replica(0).read(run.reference + i, 1, {&r.second, 1});
        theirs.front().replica(0).read(run.candidate + i, 1, {&c.second, 1});
        holds = is_row(in.runs.samples.reference, r) && is_row(in.runs.samples.candidate, c) &&
                theirs_of.try_emplace(r, c).first->second == c &&
                ours_of.try_emplace(c, r).first->second == r;
      }
    });
  }
  return holds;
}

bool is_renumbered(const CheckInput& in, const TensorResult& failed) {
  const SampleMap& samples = in.runs.samples;
  if (failed.id().role != Role::input || is_floating(failed.tensor().dtype()) ||
      samples.same_microbatches || failed.pair.rows != nullptr ||
      in.runs.list_items.contains(&failed.tensor()))
    return false;
  PairLayout layout = failed.layout();
  for (const BatchLayout& batch : batch_layouts(samples, failed.tensor().shard_shape().size())) {
    layout.batch = batch;
    const auto alignment =
        batch.kind < BatchLayout::Kind::same ? in.aligner.align(failed.pair, layout) : std::nullopt;
    if (alignment && is_renumbering(in, *alignment)) return true;
  }
  return false;
}

std::optional<Evidence> excuse(const CheckInput& in, const TensorResult& result,
                               bool gradients_match) {
  const TensorId& id = result.id();
  if (id.module.ends_with(kDropoutOffModule)) return Evidence{"checked-apart"};
  if (is_activation(id.role) || id.role == Role::buffer) {
    int call = id.role == Role::buffer ? 0 : result.tensor().call;
    if ((leaves_call(id.role) || is_pseudo_module(id.module)) &&
        in.reference.call(call).parent >= 0)
      call = in.reference.call(call).parent;
    // The model's own results are inside nothing. But another implementation need not return all
    // of them, such as a cache or a loss.
    const Translation& translation = in.runs.translation;
    if (id.role == Role::output && call == result.tensor().call &&
        !((translation.is_port() || translation.decodes) && result.pair.candidate == nullptr))
      return std::nullopt;
    if (const CallNode* around = matching_enclosure(in, call, is_backward(id.role)))
      return Evidence{"boundary-matches", {{"module", around->module}}};
    if (gradients_match) return Evidence{"gradients-match"};
  } else if (id.role == Role::grad_norm) {
    if (gradients_match) return Evidence{"gradients-match"};
  } else if (id.role == Role::gradient && result.pair.candidate == nullptr) {
    const auto& layouts = in.results.layouts.by_parameter;
    const auto known = layouts.find(parameter_name(id));
    if (known != layouts.end() &&
        norm_of(in.executor, result.tensor(), known->second.reference) == 0)
      return Evidence{"zero-in-reference"};
  } else if (id.role == Role::state) {
    const Tensor* update = in.reference.find(id, Role::update);
    if (update != nullptr && in.results.all[update->index].status == Status::matched)
      return Evidence{"update-matches"};
  }
  return std::nullopt;
}

}  // namespace

std::vector<Exemption> harmlessly_missing(const CheckInput& in) {
  std::vector<Exemption> exempt;
  const bool gradients_match = all_gradients_match(in.results);
  for (const TensorResult& result : in.results.all) {
    std::optional<Evidence> reason;
    if (result.status == Status::missing) reason = result.reason;
    if (result.status == Status::failed && result.id().role == Role::input) {
      // Two implementations may apply a top-k or a dropout at different points of one module.
      if (is_pseudo_module(result.id().module)) reason = Evidence{"differs"};
      if (is_renumbered(in, result)) reason = Evidence{"renumbered"};
    }
    if (const auto why = reason ? excuse(in, result, gradients_match) : std::nullopt) {
      exempt.push_back({result.index(), Status::excused,
                        Evidence{"excused", {{"reason", *reason}, {"excuse", *why}}}});
    }
  }
  return exempt;
}

}  // namespace ttrace
