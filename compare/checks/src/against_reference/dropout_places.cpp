#include <algorithm>
#include <cmath>

#include "checks/check.h"
#include "ttrace/difference.h"

namespace ttrace {
namespace {

constexpr std::size_t kMaxPlacesTried = 64;

bool is_dropout_place(const Tensor* tensor) {
  return tensor->id.module.ends_with(kDropoutOffModule) && tensor->missing().empty();
}

/// The number and the norm of all stored elements, which no reshaping changes.
std::pair<std::int64_t, double> size_and_norm(const Tensor& tensor) {
  std::int64_t count = 0;
  double squares = 0;
  for (const Shard& shard : tensor.shards) {
    count += shard.record->range.size();
    if (shard.record->sketch) {
      for (const double row : shard.sketch().squares) squares += row;
    } else {
      squares += difference(shard.values(), shard.values(), shard.record->range.size()).rr;
    }
  }
  return {count, std::sqrt(squares)};
}

/// Whether the two dropouts get the same values, in the same shape or in another.
bool may_be_one_place(const CheckInput& in, const Tensor& ours, const Tensor& theirs) {
  const Tolerances& tolerances = in.results.tolerances;
  const TensorPair pair{&ours, &theirs, {}, tolerances.computed(ours)};
  if (const auto found = in.aligner.search(pair, Search::thorough)) return found->passes();
  const auto [count, norm] = size_and_norm(ours);
  const auto [other_count, other_norm] = size_and_norm(theirs);
  return count == other_count && std::abs(norm - other_norm) <= tolerances.expected_error() * norm;
}

}  // namespace

/// With dropout turned off, a run records what each one would have dropped from. If each run has
/// such a tensor that the other has not, a dropout has moved.
CheckResult check_dropout_places(const CheckInput& in, Turn turn) {
  if (turn != Turn::borders || in.results.first_tie != nullptr) return {};
  std::vector<const Tensor*> ours;
  auto theirs = in.candidate.tensors();
  std::erase_if(theirs, std::not_fn(is_dropout_place));
  for (const TensorResult& result : in.results.all) {
    if (!is_dropout_place(&result.tensor())) continue;
    if (result.status == Status::matched || result.of_expert ||
        in.runs.rules.ignores(result.id())) {
      std::erase(theirs, result.pair.candidate);
    } else {
      ours.push_back(&result.tensor());
    }
  }
  const Tensor* lost = nullptr;
  for (const Tensor* place : ours) {
    const auto tried = std::span(theirs).first(std::min(theirs.size(), kMaxPlacesTried));
    const auto same = std::ranges::find_if(
        tried, [&](const Tensor* other) { return may_be_one_place(in, *place, *other); });
    if (same != tried.end()) {
      theirs.erase(theirs.begin() + (same - tried.begin()));
    } else if (lost == nullptr) {
      lost = place;
    }
  }
  if (lost == nullptr || theirs.empty()) return {};
  const Shard& moved = theirs.front()->shards.front();
  Finding finding = finding_on(lost->id, Phase::forward, theirs.front()->ranks());
  finding.subject = finding.module = in.reference.module_of(in.reference.producer_of(*lost));
  finding.cause = Cause::dropout;
  finding.evidence = {
      Evidence{"dropout-moved",
               {{"module", in.candidate.module_of(in.candidate.producer_of(*theirs.front()))}}}};
  finding.operation = {
      "aten::dropout",
      moved.file->calls().at(static_cast<std::size_t>(moved.record->call_row)).type};
  return {{finding}};
}

}  // namespace ttrace
