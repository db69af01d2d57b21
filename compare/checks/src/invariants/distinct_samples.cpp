#include <algorithm>

#include "measure/scan.h"
#include "replicas.h"

namespace ttrace {
namespace {

/// By rank: the checksums of what it has of these tensors.
std::map<int, std::vector<std::uint64_t>> by_rank(const std::vector<const Tensor*>& tensors,
                                                  Role role) {
  std::map<int, std::vector<std::uint64_t>> sums;
  for (const Tensor* tensor : tensors) {
    for (const Shard& shard : tensor->shards) {
      if (tensor->id.role == role && (role != Role::input || shard.stage == 0))
        sums[shard.rank].push_back(shard.record->checksum);
    }
  }
  return sums;
}

CheckResult wrong_samples(const Tensor& input, std::vector<int> ranks, bool same) {
  Finding finding = finding_on(input.id, Phase::setup, ranks);
  finding.subject = finding.module = "";
  finding.cause = Cause::samples;
  finding.evidence = {same ? Evidence{"same-samples", {{"ranks", ranks}}}
                           : Evidence{"split-samples", {{"ranks", ranks}, {"tensor", input.id}}}};
  return {{finding}};
}

}  // namespace

/// Data-parallel ranks must get different samples, and tensor-parallel ranks the same.
CheckResult check_distinct_samples(const CheckInput& in, Turn turn) {
  const RunGraph& run = in.candidate;
  const Tensor* input = turn == Turn::distinct_samples ? first_input(run) : nullptr;
  if (input == nullptr || run.files().size() < 2 || in.runs.rules.ignores(input->id) ||
      is_constant(in.executor, *input))
    return {};
  const bool declared = has_whole_mesh(run);
  const ReplicaMap replicas(in);
  const auto tokens = by_rank({input}, Role::input);
  // Without a mesh, ranks may share a sample between them. But then not all their results are
  // equal.
  const auto work = declared ? by_rank(run.call(input->call).tensors, Role::input)
                             : by_rank(run.tensors(), Role::output);
  std::map<std::vector<std::uint64_t>, int> first_with;
  std::map<std::pair<std::vector<int>, std::vector<int>>, int> first_at;
  for (const auto& [rank, sums] : tokens) {
    const auto data = position_on(run, rank, NameRole::data);
    const int twin =
        work.contains(rank) ? first_with.try_emplace(work.at(rank), rank).first->second : rank;
    if (twin != rank && (declared ? position_on(run, twin, NameRole::data) != data
                                  : replicas.model_of(twin) == replicas.model_of(rank)))
      return wrong_samples(*input, {twin, rank}, true);
    const int peer =
        first_at.try_emplace({data, position_on(run, rank, NameRole::context)}, rank).first->second;
    if (declared && tokens.at(peer) != sums) return wrong_samples(*input, {peer, rank}, false);
  }
  return {.tested = std::ssize(tokens) > 1 ? std::ssize(tokens) : 0};
}

}  // namespace ttrace
