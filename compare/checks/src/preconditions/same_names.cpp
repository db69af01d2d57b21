#include <algorithm>
#include <ranges>

#include "checks/check.h"

namespace ttrace {
namespace {

std::vector<std::string> weights_only_in(const CheckInput& in, const RunGraph& run,
                                         const RunGraph& other) {
  std::vector<std::string> names;
  for (const Tensor* tensor : run.tensors()) {
    if (tensor->id.role == Role::weight && other.find(tensor->id) == nullptr &&
        !in.runs.rules.ignores(tensor->id))
      names.push_back(parameter_name(tensor->id));
  }
  return names;
}

/// Whether `longer` is `name` with more dotted parts, as wrappers add them.
bool is_wrapped(const std::string& longer, const std::string& name) {
  const std::string dotted = "." + longer + ".";
  std::size_t at = 0;
  for (const auto part : std::views::split(name, '.')) {
    at = dotted.find("." + std::string(part.begin(), part.end()) + ".", at);
    if (at == std::string::npos) return false;
    at += part.size() + 1;
  }
  return at + 1 == dotted.size();
}

}  // namespace

/// Weights that only go by other names, as inside an unknown wrapper, have not been dropped.
CheckResult check_same_names(const CheckInput& in, Turn turn) {
  if (turn != Turn::same_data || in.runs.translation.is_port()) return {};
  const auto ours = weights_only_in(in, in.reference, in.candidate);
  const auto theirs = weights_only_in(in, in.candidate, in.reference);
  if (ours.empty() || theirs.empty()) return {};
  const auto counterpart = [&](const std::string& name) {
    return std::ranges::find_if(theirs, [&](const std::string& other) {
      return is_wrapped(other, name) || is_wrapped(name, other);
    });
  };
  const bool wrapped =
      ours.size() == theirs.size() && std::ranges::all_of(ours, [&](const std::string& name) {
        return counterpart(name) != theirs.end();
      });
  const auto paired = std::ranges::count_if(in.results.all, [](const TensorResult& result) {
    return result.id().role == Role::weight && result.pair.candidate != nullptr;
  });
  const bool sketched = in.reference.has_sketches() || in.candidate.has_sketches();
  if (!wrapped && !sketched && paired > std::ssize(ours)) return {};
  return {.incomparable =
              Evidence{"other-names",
                       {{"count", ours.size()},
                        {"wrapped", wrapped},
                        {"sketched", sketched},
                        {"reference", ours.front()},
                        {"candidate", wrapped ? *counterpart(ours.front()) : theirs.front()}}}};
}

}  // namespace ttrace
