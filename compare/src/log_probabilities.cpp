#include "log_probabilities.h"

#include <algorithm>
#include <cmath>
#include <ranges>

#include "graph/whole_reader.h"
#include "inspect/whole_tensor.h"
#include "translate/dense.h"

namespace ttrace {
namespace {

double log_probability(std::span<const double> logits, std::size_t token) {
  const double top = std::ranges::max(logits);
  double sum = 0;
  for (const double logit : logits) sum += std::exp(logit - top);
  return logits[token] - top - std::log(sum);
}

/// The model's first result of three dims, if its head has given it a feature for each token.
const TensorResult* find_logits(const CheckInput& in, const Tensor& ids) {
  const auto takes_ids = [&](const CallNode& call) {
    return call.children.empty() && !call.tensors.empty() && !is_floating(call.tensors[0]->dtype());
  };
  std::set<std::int64_t> vocabularies;
  for (const CallNode& call : in.reference.calls() | std::views::filter(takes_ids)) {
    for (const Tensor* weight : in.reference.tensors()) {
      if (weight->id.role == Role::weight && weight->id.module == call.module &&
          weight->shard_shape().size() == 2)
        vocabularies.insert(weight->shard_shape().front());
    }
  }
  for (const Tensor* tensor : in.reference.call(ids.call).tensors) {
    const TensorResult& result = in.results.all[tensor->index];
    if (tensor->id.role == Role::output && tensor->shard_shape().size() == 3 && result.comparison &&
        !result.pair.is_sketched() && vocabularies.contains(tensor->shard_shape().back()))
      return &result;
  }
  return nullptr;
}

}  // namespace

std::optional<LogProbabilities> compare_log_probabilities(const CheckInput& in) {
  const Tensor* ids = first_input(in.reference);
  const auto has_gradient = [](const TensorResult& result) {
    return result.phase > Phase::forward;
  };
  if (ids == nullptr || is_floating(ids->dtype()) || in.executor.held() != nullptr ||
      std::ranges::any_of(in.results.all, has_gradient))
    return std::nullopt;
  const TensorResult* logits = find_logits(in, *ids);
  if (logits == nullptr) return std::nullopt;
  const Alignment alignment = in.alignment(*logits);
  const Batches& batches = in.runs.samples.reference;
  const auto groups = batches.group(*ids);
  LogProbabilities sums;
  for (std::size_t part = 0; part < std::min(groups.size(), alignment.reference.size()); ++part) {
    const auto fed = assemble(groups[part], {});
    const Shape& shape = alignment.reference[part].shape;
    if (!fed || fed->shape.size() != 2 || shape.size() != 3 || shape[0] != fed->shape[0]) continue;
    const Dense tokens = Dense::of(*fed);
    WholeReader ours(alignment.reference[part]);
    const WholeTensor theirs = build_whole(alignment, part, 0, logits->pair.candidate->dtype());
    std::vector<double> row(static_cast<std::size_t>(shape[2]));
    const auto skipped = fed->shape[1] - shape[1];  // A sampler has only the last positions.
    for (const Sample& sample : batches.samples) {
      if (sample.microbatch != part || sample.row >= shape[0] || sample.span.end > fed->shape[1])
        continue;
      for (auto at = std::max(sample.span.begin, skipped); at + 1 < sample.span.end; ++at) {
        const double token = tokens.values[(sample.row * fed->shape[1]) + at + 1];
        if (token < 0 || token >= static_cast<double>(shape[2])) continue;
        const auto begin = ((sample.row * shape[1]) + at - skipped) * shape[2];
        widen(Values{theirs.bytes.data(), theirs.dtype}.at(begin), row);
        const auto next = static_cast<std::size_t>(token);
        const double d = log_probability(row, next) -
                         log_probability(ours.read({begin, begin + shape[2]}), next);
        sums = {sums.tokens + 1, sums.mean + std::abs(d), std::max(sums.largest, std::abs(d)),
                sums.kl + std::expm1(-d) + d};
      }
    }
  }
  if (sums.tokens == 0) return std::nullopt;
  sums.mean /= static_cast<double>(sums.tokens);
  sums.kl /= static_cast<double>(sums.tokens);
  return sums;
}

}  // namespace ttrace
