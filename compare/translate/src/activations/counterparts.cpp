#include "activations/counterparts.h"

#include <algorithm>
#include <cmath>
#include <ranges>

#include "ttrace/difference.h"

namespace ttrace {
namespace {

std::string parent_of(const std::string& name) {
  const auto dot = name.rfind('.');
  return dot == std::string::npos ? "" : name.substr(0, dot);
}

/// For each module, the weights in it. A tied one counts under each of its names.
std::map<std::string, std::set<std::string>> by_module(
    std::map<std::string, std::set<std::string>> by_name, const RunInfo& info) {
  for (const auto& [alias, name] : info.aliases) {
    if (by_name.contains(name)) by_name[alias] = by_name.at(name);
  }
  std::map<std::string, std::set<std::string>> sets;
  for (const auto& [name, sources] : by_name) {
    for (std::string module = parent_of(name); !module.empty(); module = parent_of(module))
      sets[module].insert(sources.begin(), sources.end());
  }
  return sets;
}

/// No order, cut or replica of the elements changes it.
double rms_of(const Tensor& tensor) {
  double squares = 0;
  double count = 0;
  for (const Shard& shard : tensor.shards) {
    squares += difference(shard.values(), shard.values(), shard.record->range.size()).rr;
    count += static_cast<double>(shard.record->range.size());
  }
  return count == 0 ? 0 : std::sqrt(squares / count);
}

bool can_stand_for(const Tensor& theirs, const Tensor& ours) {
  return is_readable(theirs) && is_floating(theirs.dtype()) == is_floating(ours.dtype());
}

const Tensor* first_like(const CallNode& theirs, const Tensor& ours) {
  const auto found = std::ranges::find_if(theirs.tensors, [&](const Tensor* tensor) {
    return tensor->id.role == ours.id.role && can_stand_for(*tensor, ours);
  });
  return found == theirs.tensors.end() ? nullptr : *found;
}

}  // namespace

Counterparts::Counterparts(const Weights& weights, const Shapes& shapes,
                           const std::vector<Conversion>& conversions)
    : weights_(weights), shapes_(shapes) {
  std::map<std::string, WeightSet> ours;
  std::map<std::string, WeightSet> theirs;
  for (const Conversion& conversion : conversions) {
    for (const Conversion::Part& part : conversion.parts) {
      ours[part.name] = {part.name};
      if (theirs[conversion.name].insert(part.name).second && shapes.at(part.name).size() == 2)
        uses_[parent_of(part.name)].push_back(&conversion);
    }
  }
  our_sets_ = by_module(std::move(ours), weights.reference.info());
  for (const auto& [module, set] : by_module(std::move(theirs), weights.candidate.info())) {
    // One of several modules that share a fused weight does not compute all that it does.
    const auto is_all_here = [&, &here = module](const std::string& name) {
      const auto uses = uses_.find(parent_of(name));
      return uses == uses_.end() || std::ranges::all_of(uses->second, [&](const Conversion* use) {
               return use->is_rename() || is_within(use->name, here);
             });
    };
    if (std::ranges::all_of(set, is_all_here)) their_modules_.emplace(set, module);
  }
  for (const Tensor* tensor : weights.candidate.tensors()) {
    if (tensor->call < 0 || is_backward(tensor->id.role) || !is_readable(*tensor) ||
        is_pseudo_module(tensor->id.module))
      continue;
    if (const double rms = rms_of(*tensor); std::isfinite(rms)) by_rms_.emplace(rms, tensor);
  }
}

std::vector<const CallNode*> Counterparts::equivalents(const CallNode& ours) const {
  std::vector<std::string> modules;
  if (ours.module.empty()) modules.emplace_back();
  if (const auto set = our_sets_.find(ours.module); set != our_sets_.end()) {
    const auto [begin, end] = their_modules_.equal_range(set->second);
    for (auto at = begin; at != end; ++at) modules.push_back(at->second);
  }
  // Of nested modules with the same weights, a leaf is likeliest to be the innermost.
  if (ours.children.empty()) std::ranges::reverse(modules);
  std::vector<const CallNode*> calls;
  for (const std::string& module : modules) {
    if (const CallNode* call = weights_.candidate.find_call(module, ours.index))
      calls.push_back(call);
  }
  return calls;
}

bool Counterparts::are_equivalent(const CallNode& ours, const CallNode& theirs) const {
  return std::ranges::count(equivalents(ours), &theirs) > 0;
}

const Tensor* Counterparts::last_bias_in(const CallNode& theirs) const {
  const auto is_it = [&](const Tensor* weight) {
    return !is_matrix(weight) && is_within(weight->id.module, theirs.module) &&
           weights_.candidate.info().role_of(NameOf::weight, weight->id.path) == NameRole::bias;
  };
  const auto last_first = weights_.theirs | std::views::reverse;
  const auto found = std::ranges::find_if(last_first, is_it);
  return found == last_first.end() ? nullptr : *found;
}

/// A fused or split module has the same input, and its output has a feature for each row.
void Counterparts::add_converted(const Tensor& ours, std::vector<Source>& found) const {
  const auto uses = uses_.find(ours.id.module);
  if (uses == uses_.end()) return;
  Source gathered;
  for (const Conversion* use : uses->second) {
    const CallNode* call = weights_.candidate.find_call(parent_of(use->name), ours.id.call);
    const Tensor* tensor = call != nullptr ? first_like(*call, ours) : nullptr;
    const Tensor* weight = Weights::find(weights_.theirs, use->name);
    if (tensor == nullptr || weight == nullptr || use->is_rename() || use->stack > 0) return;
    if (ours.id.role == Role::input) found.push_back({{{tensor}}});
    Source::Piece& piece =
        gathered.pieces.emplace_back(Source::Piece{tensor, weight, use->transposed});
    for (const auto& [part, row] : rows_of(*use, shapes_))
      piece.features.push_back(parent_of(use->parts[part].name) == ours.id.module ? row : -1);
  }
  found.push_back(std::move(gathered));
}

std::vector<Source> Counterparts::by_weights(const Tensor& ours) const {
  std::vector<Source> found;
  for (const CallNode* call : equivalents(weights_.reference.call(ours.call))) {
    for (const Tensor* tensor : call->tensors) {
      if (tensor->id.role != ours.id.role || !can_stand_for(*tensor, ours)) continue;
      const bool may_lack_bias = ours.id.role == Role::output && call->parent >= 0;
      found.push_back({{{tensor}}, may_lack_bias ? last_bias_in(*call) : nullptr});
    }
  }
  add_converted(ours, found);
  return found;
}

std::vector<Source> Counterparts::by_size(const Tensor& ours) const {
  constexpr double kNear = 0.02;
  constexpr std::size_t kMaxTried = 4;
  std::string around;
  for (int call = weights_.reference.call(ours.call).parent; call >= 0 && around.empty();
       call = weights_.reference.call(call).parent) {
    if (const auto same = equivalents(weights_.reference.call(call)); !same.empty())
      around = same.front()->module;
  }
  const double rms = rms_of(ours);
  if (!std::isfinite(rms)) return {};
  std::multimap<double, const Tensor*> nearest;
  std::set<std::pair<std::uint64_t, Shape>> seen;
  for (auto at = by_rms_.lower_bound(rms * (1 - kNear));
       at != by_rms_.end() && at->first <= rms * (1 + kNear); ++at) {
    const Tensor& theirs = *at->second;
    if (can_stand_for(theirs, ours) && is_within(theirs.id.module, around) &&
        seen.emplace(theirs.shards.front().record->checksum, theirs.shard_shape()).second)
      nearest.emplace(std::abs(at->first - rms), &theirs);
  }
  std::vector<Source> found;
  for (const auto& [gap, tensor] : nearest) {
    if (found.size() < kMaxTried) found.push_back({{{tensor}}});
  }
  return found;
}

}  // namespace ttrace
