#include "list_items.h"

#include <algorithm>

#include "ttrace/calibration.h"

namespace ttrace {
namespace {

/// A microbatch, and an index into its list.
using ItemPlace = std::pair<std::size_t, std::size_t>;

/// A list among a call's inputs or outputs.
struct TensorList {
  std::vector<const Tensor*> items;
  std::vector<std::size_t> lengths;  ///< By microbatch.
};

/// By role, and by path without its indices.
std::map<std::pair<Role, std::string>, TensorList> lists_of(const CallNode& call,
                                                            const Batches& batches) {
  std::map<std::pair<Role, std::string>, TensorList> lists;
  for (const Tensor* tensor : call.tensors) {
    const std::string kind = kind_of(tensor->id.path);
    if (is_backward(tensor->id.role) || kind == tensor->id.path) continue;
    TensorList& list = lists[{tensor->id.role, kind}];
    list.items.push_back(tensor);
    list.lengths.resize(batches.microbatches.size());
    const auto groups = batches.group(*tensor);
    for (std::size_t i = 0; i < list.lengths.size(); ++i) {
      if (!groups[i].empty()) list.lengths[i] = list.items.size();
    }
  }
  return lists;
}

/// If each sample has as many items as every other.
std::map<ItemPlace, ItemPlace> by_sample(const SampleMap& samples, const TensorList& ours,
                                         const TensorList& theirs) {
  std::map<ItemPlace, ItemPlace> places;
  for (const auto& [r, c] : samples.pairs) {
    const auto rows = static_cast<std::size_t>(samples.reference.microbatches[r.microbatch].rows);
    const auto other = static_cast<std::size_t>(samples.candidate.microbatches[c.microbatch].rows);
    const std::size_t each = ours.lengths[r.microbatch] / std::max<std::size_t>(rows, 1);
    if (each * rows != ours.lengths[r.microbatch] || each * other != theirs.lengths[c.microbatch])
      return {};
    for (std::size_t i = 0; i < each; ++i)
      places[{r.microbatch, (r.row * each) + i}] = {c.microbatch, (c.row * each) + i};
  }
  return places;
}

/// If one run's list is the other's lists, one after the other.
std::map<ItemPlace, ItemPlace> by_order(const SampleMap::Nesting& nesting, const TensorList& ours,
                                        const TensorList& theirs) {
  const TensorList& whole = nesting.candidate_cuts ? ours : theirs;
  const TensorList& cut = nesting.candidate_cuts ? theirs : ours;
  std::map<ItemPlace, ItemPlace> places;
  for (std::size_t microbatch = 0; microbatch < nesting.parts.size(); ++microbatch) {
    std::size_t next = 0;
    for (const std::size_t part : nesting.parts[microbatch]) {
      for (std::size_t i = 0; i < cut.lengths[part]; ++i, ++next) {
        const ItemPlace in_whole{microbatch, next};
        const ItemPlace in_part{part, i};
        places[nesting.candidate_cuts ? in_whole : in_part] =
            nesting.candidate_cuts ? in_part : in_whole;
      }
    }
    if (next != whole.lengths[microbatch]) return {};
  }
  return places;
}

const Tensor* gradient_of(const RunGraph& run, const Tensor* tensor) {
  TensorId id = tensor->id;
  id.role = id.role == Role::input ? Role::input_grad : Role::output_grad;
  return run.find(id);
}

}  // namespace

std::map<const Tensor*, Correspondence::ListItem> pair_list_items(const Correspondence& runs) {
  const SampleMap& samples = runs.samples;
  std::map<const Tensor*, Correspondence::ListItem> paired;
  if (samples.same_microbatches || !samples.complete()) return paired;
  const auto add = [&](const Tensor* ours, std::size_t to, const Tensor* theirs, std::size_t from) {
    if (ours == nullptr || theirs == nullptr) return;
    const auto shards = samples.candidate.group(*theirs).at(from);
    if (shards.empty()) return;
    auto& [tensor, groups] = paired[ours];
    tensor = {theirs->id, std::move(tensor.shards), {}, theirs->call};
    tensor.shards.insert(tensor.shards.end(), shards.begin(), shards.end());
    groups.resize(samples.reference.microbatches.size());
    groups[to] = shards;
  };
  for (const CallNode& call : runs.reference.calls()) {
    const CallNode* other = runs.candidate.find_call(call.module, call.index);
    const auto lists = lists_of(call, samples.reference);
    if (other == nullptr || lists.empty()) continue;
    auto others = lists_of(*other, samples.candidate);
    for (const auto& [key, ours] : lists) {
      const TensorList& theirs = others[key];
      if (theirs.items.empty() || theirs.items.size() == ours.items.size()) continue;
      auto places = by_sample(samples, ours, theirs);
      if (places.empty() && samples.nesting) places = by_order(*samples.nesting, ours, theirs);
      for (const auto& [r, c] : places) {
        const Tensor* item = ours.items[r.second];
        const Tensor* partner = theirs.items[c.second];
        add(item, r.first, partner, c.first);
        add(gradient_of(runs.reference, item), r.first, gradient_of(runs.candidate, partner),
            c.first);
      }
    }
  }
  return paired;
}

}  // namespace ttrace
