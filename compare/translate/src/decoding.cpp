#include "decoding.h"

#include <algorithm>
#include <numeric>

#include "translate/dense.h"

namespace ttrace {
namespace {

/// The calls that feed one batch of sequences.
struct Decode {
  std::int64_t batch = 0;
  std::vector<int> microbatches;
  Shape lengths;

  [[nodiscard]] std::int64_t length() const { return std::reduce(lengths.begin(), lengths.end()); }
};

/// The shapes of the token ids of a run that has only a forward pass, by microbatch.
std::map<int, Shape> fed_tokens(const RunGraph& run) {
  const Tensor* ids = first_input(run);
  std::map<int, Shape> shapes;
  if (ids == nullptr || is_floating(ids->dtype()) || run.has_sketches() ||
      std::ranges::any_of(run.tensors(), [](const Tensor* t) { return is_backward(t->id.role); }))
    return shapes;
  for (const Shard& shard : ids->shards) {
    if (shard.record->shape.size() != 2) return {};
    shapes.try_emplace(shard.microbatch, shard.record->shape);
  }
  return shapes;
}

/// A new batch begins with a prompt after single tokens, or where the sequences are long enough.
std::vector<Decode> find_decodes(const std::map<int, Shape>& fed, std::int64_t limit) {
  std::vector<Decode> decodes;
  for (const auto& [microbatch, shape] : fed) {
    if (decodes.empty() || decodes.back().batch != shape[0] ||
        decodes.back().length() + shape[1] > limit ||
        (shape[1] > 1 && decodes.back().lengths.back() == 1))
      decodes.push_back({shape[0]});
    decodes.back().microbatches.push_back(microbatch);
    decodes.back().lengths.push_back(shape[1]);
  }
  return decodes;
}

/// The dims that may count positions, the likeliest first.
std::vector<std::size_t> position_dims(const Shape& shape) {
  std::vector<std::size_t> dims =
      shape.size() > 3 ? std::vector<std::size_t>{2, 1, 0} : std::vector<std::size_t>{1, 0};
  std::erase_if(dims, [&](std::size_t dim) { return dim >= shape.size(); });
  return dims;
}

std::vector<std::int64_t> indices_from(std::int64_t begin, std::int64_t count) {
  std::vector<std::int64_t> indices(static_cast<std::size_t>(count));
  std::iota(indices.begin(), indices.end(), begin);
  return indices;
}

/// Repeats a dim of one element, as for positions that all rows share.
Dense broadcast(const Dense& dense, std::size_t dim, std::int64_t size) {
  return dense.gathered(dim, std::vector<std::int64_t>(static_cast<std::size_t>(size)));
}

/// Keys that lay in the future are masked: by the lowest number in a mask that is added, else by 0.
void pad_keys(Dense& part, std::int64_t keys, double fill) {
  const auto had = part.shape.back();
  part.shape.back() = keys;
  Dense padded = Dense::filled(part.shape, fill);
  for (std::int64_t row = 0; row < std::ssize(part.values) / had; ++row)
    std::copy_n(part.values.begin() + (row * had), had, padded.values.begin() + (row * keys));
  part = std::move(padded);
}

std::optional<Dense> concatenate(std::vector<Dense> parts, std::size_t along) {
  Dense all{parts.front().shape};
  all.shape[along] = 0;
  for (const Dense& part : parts) {
    for (std::size_t dim = 0; dim < all.shape.size(); ++dim)
      all.shape[dim] = dim == along ? all.shape[dim] + part.shape[dim]
                                    : std::max(all.shape[dim], part.shape[dim]);
  }
  for (Dense& part : parts) {
    for (std::size_t dim = 0; dim < all.shape.size(); ++dim) {
      if (dim == along || part.shape[dim] == all.shape[dim]) continue;
      if (part.shape[dim] != 1) return std::nullopt;
      part = broadcast(part, dim, all.shape[dim]);
    }
  }
  const auto outer =
      element_count({all.shape.begin(), all.shape.begin() + static_cast<int>(along)});
  for (std::int64_t i = 0; i < outer; ++i) {
    for (const Dense& part : parts) {
      const auto block = std::ssize(part.values) / outer;
      std::copy_n(part.values.begin() + (i * block), block, std::back_inserter(all.values));
    }
  }
  return all;
}

std::optional<Dense> join(std::vector<Dense> parts, const Decode& decode, DType dtype) {
  const std::size_t dims = parts.front().shape.size();
  const auto has_sizes = [&](std::size_t dim, const Shape& sizes) {
    return std::ranges::equal(parts, sizes, {}, [&](const Dense& part) { return part.shape[dim]; });
  };
  if (dims == 0 || !std::ranges::all_of(parts, [&](const Dense& part) {
        return part.shape.size() == dims && !part.values.empty();
      }))
    return std::nullopt;
  Shape so_far;
  std::partial_sum(decode.lengths.begin(), decode.lengths.end(), std::back_inserter(so_far));
  Shape last_only = decode.lengths;  // Of a prompt's logits, a sampler computes only the last.
  last_only.front() = 1;
  for (const Shape& sizes : {decode.lengths, last_only}) {
    for (const std::size_t dim : position_dims(parts.front().shape)) {
      if (!has_sizes(dim, sizes) || (dims == 2 && has_sizes(1, so_far))) continue;
      const bool is_added = is_floating(dtype) && std::ranges::max(parts.back().values) <= 0;
      if (dim + 1 < dims && has_sizes(dims - 1, so_far)) {
        for (Dense& part : parts) pad_keys(part, so_far.back(), is_added ? -largest(dtype) : 0);
      }
      return concatenate(std::move(parts), dim);
    }
  }
  for (std::size_t dim = 0; dim < dims; ++dim) {
    if (has_sizes(dim, so_far)) return parts.back();  // A cache, or a mask of all tokens so far.
  }
  Shape tokens = decode.lengths;
  for (auto& count : tokens) count *= decode.batch;
  if (dims != 2 || !has_sizes(0, tokens)) return std::nullopt;
  for (Dense& part : parts) part.shape = {decode.batch, std::ssize(part.values) / decode.batch};
  auto flat = concatenate(std::move(parts), 1);
  const auto rows = decode.batch * so_far.back();
  if (flat) flat->shape = {rows, std::ssize(flat->values) / rows};
  return flat;
}

/// Empty unless every call has the tensor.
std::vector<Shard> joined_shards(const Tensor& tensor, const std::vector<Decode>& decodes) {
  std::map<std::pair<int, int>, const Shard*> by_call;
  for (const Shard& shard : tensor.shards) by_call[{shard.rank, shard.microbatch}] = &shard;
  std::vector<Shard> shards;
  for (const int rank : tensor.ranks()) {
    for (const Decode& decode : decodes) {
      std::vector<Dense> parts;
      for (const int microbatch : decode.microbatches) {
        if (!by_call.contains({rank, microbatch})) return {};
        parts.push_back(Dense::of(*by_call.at({rank, microbatch})));
      }
      const auto all =
          parts.size() == 1 ? parts[0] : join(std::move(parts), decode, tensor.dtype());
      if (!all) return {};
      shards.push_back(all->as_shard(*by_call.at({rank, decode.microbatches.front()})));
      shards.back().microbatch = static_cast<int>(&decode - decodes.data());
    }
  }
  return shards;
}

template <typename ShardsOf>
RunGraph with_activations(const RunGraph& run, ShardsOf shards_of) {
  auto tensors = run.all_tensors();
  for (Tensor& tensor : tensors) {
    if (tensor.call >= 0 && !tensor.shards.empty() && is_readable(tensor))
      tensor.shards = shards_of(tensor);
  }
  return RunGraph(run.files()).rebuilt(run.calls(), std::move(tensors), run.step());
}

RunGraph joined(const RunGraph& run, const std::vector<Decode>& decodes) {
  return with_activations(run,
                          [&](const Tensor& tensor) { return joined_shards(tensor, decodes); });
}

/// The last tensor that has a position for each token, or for each that was sampled.
const Tensor* last_logits(const RunGraph& run) {
  const auto found =
      std::find_if(run.tensors().rbegin(), run.tensors().rend(), [&](const Tensor* t) {
        return t->id.role == Role::output && t->shard_shape().size() == 3 &&
               run.call(t->call).children.empty();
      });
  return found == run.tensors().rend() ? nullptr : *found;
}

/// A decoder never feeds its last token, and may skip a prompt's logits. The model is causal, so
/// the other run can be cut to the same positions.
RunGraph cut_like(const RunGraph& full, std::int64_t length, const RunGraph& decoder,
                  const Decode& decode) {
  const auto fed = decode.length();
  const Tensor* our_logits = last_logits(full);
  const Tensor* logits = last_logits(decoder);
  const auto sampled = fed - decode.lengths.front() + 1;
  const bool skips = our_logits != nullptr && logits != nullptr &&
                     logits->shard_shape()[0] * logits->shard_shape()[1] == decode.batch * sampled;
  return with_activations(full, [&](const Tensor& tensor) {
    const Tensor* same = decoder.find(tensor.id);
    Shape wanted = tensor.shard_shape();
    if (same != nullptr && same->shard_shape().size() == wanted.size()) {
      wanted = same->shard_shape();
    } else {
      const auto dims = position_dims(wanted);
      const auto dim = std::ranges::find(dims, length, [&](std::size_t d) { return wanted[d]; });
      const bool late =
          skips && (tensor.call == our_logits->call || tensor.index > our_logits->index);
      if (dim != dims.end()) wanted[*dim] = late ? sampled : fed;
    }
    std::vector<Shard> shards = tensor.shards;
    for (Shard& shard : shards) {
      std::optional<Dense> dense;
      for (std::size_t dim = 0; dim < std::min(wanted.size(), shard.record->shape.size()); ++dim) {
        const auto size = shard.record->shape[dim];
        const bool cuts =
            size == length && wanted[dim] < size && (wanted[dim] == fed || wanted[dim] == sampled);
        const bool repeats = dim == 0 && size == 1 && wanted[0] > 1 && wanted[0] == decode.batch;
        if (!cuts && !repeats) continue;
        if (!dense) dense = Dense::of(shard);
        dense = cuts ? dense->gathered(dim, indices_from(fed - wanted[dim], wanted[dim]))
                     : broadcast(*dense, 0, decode.batch);
      }
      if (dense) shard = dense->as_shard(shard);
    }
    return shards;
  });
}

std::int64_t longest(const std::map<int, Shape>& fed) {
  std::int64_t length = 0;
  for (const auto& [microbatch, shape] : fed) length = std::max(length, shape[1]);
  return length;
}

}  // namespace

std::optional<Correspondence> join_decoding(const Correspondence& runs) {
  const auto ours = fed_tokens(runs.reference);
  const auto theirs = fed_tokens(runs.candidate);
  if (ours.empty() || theirs.empty() || longest(ours) == longest(theirs)) return std::nullopt;
  const bool candidate_decodes = longest(theirs) < longest(ours);
  const RunGraph& decoder = candidate_decodes ? runs.candidate : runs.reference;
  const RunGraph& full = candidate_decodes ? runs.reference : runs.candidate;
  const auto length = std::max(longest(ours), longest(theirs));
  const auto decodes = find_decodes(candidate_decodes ? theirs : ours, length);

  RunGraph whole = joined(decoder, decodes);
  RunGraph cut = cut_like(full, length, whole, decodes.front());
  std::optional<Correspondence> found;
  found.emplace(candidate_decodes ? pair_runs(std::move(cut), std::move(whole), runs.rules)
                                  : pair_runs(std::move(whole), std::move(cut), runs.rules));
  const auto is_better = [&] {
    return !found->samples.pairs.empty() &&
           found->samples.lost.size() + found->samples.extra.size() <
               runs.samples.lost.size() + runs.samples.extra.size();
  };
  // Shorter sequences that no calls continue are other data.
  const bool continues = decodes.front().lengths.size() > 1;
  // The positions that the candidate never reached must not pass.
  const bool stops_early = candidate_decodes && decodes.front().length() + 1 < length;
  if (continues && !stops_early && found->samples.complete()) return found;
  // Both may decode, in other pieces.
  Correspondence both =
      pair_runs(joined(runs.reference, find_decodes(ours, INT64_MAX)),
                joined(runs.candidate, find_decodes(theirs, INT64_MAX)), runs.rules);
  if (both.samples.complete() &&
      std::max(ours.size(), theirs.size()) > both.samples.reference.microbatches.size())
    return both;
  if (continues && !stops_early && is_better()) return found;
  return std::nullopt;
}

}  // namespace ttrace
