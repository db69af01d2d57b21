#include "pair/correspondence.h"

#include <algorithm>

#include "list_items.h"

namespace ttrace {
namespace {

/// The paths of a call's tensors that have the role and the kind of `like`, and that the other
/// run lacks. A path that starts with a tilde pairs only by name.
std::vector<std::string> unpaired(const CallNode& call, const Tensor& like, const RunGraph& other) {
  std::vector<std::string> paths;
  for (const Tensor* tensor : call.tensors) {
    if (tensor->id.role == like.id.role &&
        is_floating(tensor->dtype()) == is_floating(like.dtype()) &&
        !tensor->id.path.starts_with('~') && other.find(tensor->id) == nullptr) {
      paths.push_back(tensor->id.path);
    }
  }
  return paths;
}

/// Two implementations name their arguments differently, so those of a call that no name pairs are
/// paired in order.
const Tensor* find_partner(const RunGraph& reference, const RunGraph& candidate,
                           const Tensor& tensor) {
  if (const Tensor* same = candidate.find(tensor.id); same != nullptr || tensor.call < 0)
    return same;
  const CallNode* call = candidate.find_call(tensor.id.module, tensor.id.call);
  if (call == nullptr) return nullptr;

  // A gradient goes with its tensor.
  TensorId id = activation_of(tensor.id);
  const Tensor* forward = reference.find(id);
  if (forward == nullptr) return nullptr;
  const auto ours = unpaired(reference.call(tensor.call), *forward, candidate);
  const auto theirs = unpaired(*call, *forward, reference);
  const auto position = static_cast<std::size_t>(std::ranges::find(ours, id.path) - ours.begin());
  // Beyond a call's first tensor, order means something only if both have as many.
  const bool first = *std::ranges::find(reference.call(tensor.call).tensors, id.role,
                                        [](const Tensor* t) { return t->id.role; }) == forward;
  if (position >= std::min(ours.size(), theirs.size()) || (!first && ours.size() != theirs.size()))
    return nullptr;
  id.path = theirs[position];
  id.role = tensor.id.role;
  return candidate.find(id);
}

}  // namespace

Correspondence pair_runs(RunGraph reference, RunGraph candidate, const Rules& rules,
                         std::optional<SampleMap> known) {
  SampleMap samples = known ? std::move(*known) : match_samples(reference, candidate);
  std::vector<const Tensor*> partners;
  for (const Tensor* tensor : reference.tensors())
    partners.push_back(find_partner(reference, candidate, *tensor));
  Correspondence runs{std::move(reference), std::move(candidate), rules, std::move(samples),
                      std::move(partners)};
  runs.list_items = pair_list_items(runs);
  for (const auto& [tensor, item] : runs.list_items) runs.partners[tensor->index] = &item.tensor;
  return runs;
}

}  // namespace ttrace
