#include "activations/source.h"

#include <algorithm>

#include "weights/weights.h"

namespace ttrace {
namespace {

const Shard* beside(const Tensor& tensor, const Shard& shard) {
  const auto found = std::ranges::find_if(tensor.shards, [&](const Shard& other) {
    return other.rank == shard.rank && (tensor.call < 0 || other.microbatch == shard.microbatch);
  });
  return found == tensor.shards.end() ? nullptr : &*found;
}

/// The reference's feature for each of a rank's. A rank has those of its rows of the weight.
std::vector<std::int64_t> local_features(const Source::Piece& piece, int rank, std::int64_t count) {
  if (count == std::ssize(piece.features)) return piece.features;
  const std::size_t dim = piece.transposed ? 1 : 0;
  for (const Assembly& whole : possible_wholes(*piece.weight)) {
    if (whole.shape.size() != 2 || whole.shape[dim] != std::ssize(piece.features)) continue;
    for (const Tile& tile : whole.tiles) {
      if (std::ranges::count(tile.replicas.front().holders, rank, &Shard::rank) == 0) continue;
      std::vector<std::int64_t> features;
      for (const auto& [begin, end] : tile.region[dim])
        features.insert(features.end(), piece.features.begin() + begin,
                        piece.features.begin() + end);
      if (std::ssize(features) == count) return features;
    }
  }
  return {};
}

/// The features that one rank has of all pieces, in the reference's order.
std::optional<Dense> gather_features(const Source& source, const Shard& like) {
  std::vector<Dense> parts;
  std::map<std::int64_t, std::pair<std::size_t, std::int64_t>> places;
  for (const Source::Piece& piece : source.pieces) {
    const Shard* shard = beside(*piece.tensor, like);
    if (shard == nullptr || shard->record->shape.empty()) return std::nullopt;
    const auto features = local_features(piece, like.rank, shard->record->shape.back());
    if (features.empty()) return std::nullopt;
    for (std::int64_t i = 0; i < std::ssize(features); ++i) places[features[i]] = {parts.size(), i};
    parts.push_back(Dense::of(*shard));
    if (!std::equal(parts[0].shape.begin(), parts[0].shape.end() - 1, parts.back().shape.begin(),
                    parts.back().shape.end() - 1))
      return std::nullopt;
  }
  places.erase(-1);
  Dense out{parts[0].shape};
  out.shape.back() = std::ssize(places);
  for (std::int64_t row = 0; row < std::ssize(parts[0].values) / parts[0].shape.back(); ++row) {
    for (const auto& [feature, place] : places) {
      const Dense& part = parts[place.first];
      out.values.push_back(part.values[(row * part.shape.back()) + place.second]);
    }
  }
  return out;
}

bool add_bias(Dense& dense, const Tensor& bias, const Shard& like) {
  const Shard* own = beside(bias, like);
  if (own == nullptr || dense.shape.empty() || own->record->shape != Shape{dense.shape.back()})
    return false;
  const auto added = Dense::of(*own).values;
  for (std::size_t i = 0; i < dense.values.size(); ++i) dense.values[i] += added[i % added.size()];
  return true;
}

bool arrange(Dense& dense, const Arrangement& how, std::size_t dims, std::int64_t batch) {
  if (how.unflattened != Arrangement::Batch::as_is) {
    if (dense.shape.empty() || batch < 1 || dense.shape[0] % batch != 0) return false;
    dense.shape[0] /= batch;
    dense.shape.insert(dense.shape.begin() + (how.unflattened == Arrangement::Batch::major ? 0 : 1),
                       batch);
  }
  if (how.swap + 1 >= std::max<std::int64_t>(std::ssize(dense.shape), 1)) return false;
  if (how.swap >= 0) dense = dense.swapped(static_cast<std::size_t>(how.swap));
  while (dense.shape.size() > std::max<std::size_t>(dims, 1)) {
    const auto merged = how.merges_last ? dense.shape.end() - 2 : dense.shape.begin();
    *merged *= *(merged + 1);
    dense.shape.erase(merged + 1);
  }
  return dense.shape.size() == dims;
}

}  // namespace

std::optional<Source> Source::gradient(const RunGraph& candidate) const {
  Source source{pieces};
  for (Piece& piece : source.pieces) {
    TensorId id = piece.tensor->id;
    id.role = id.role == Role::input ? Role::input_grad : Role::output_grad;
    piece.tensor = candidate.find(id);
    if (piece.tensor == nullptr || !is_readable(*piece.tensor)) return std::nullopt;
  }
  return source;
}

std::vector<Arrangement> Source::arrangements(std::size_t dims) const {
  using enum Arrangement::Batch;
  const std::size_t own = first().shard_shape().size();
  std::vector<Arrangement> found;
  for (const auto batch : {as_is, major, minor}) {
    const std::size_t split = batch == as_is ? own : own + 1;
    if (split < dims || (batch != as_is && own > 2)) continue;
    for (int swap = -1; swap < std::clamp(static_cast<int>(split) - 1, 0, 2); ++swap) {
      if (batch != as_is && swap < 0 && split > dims) continue;  // It would be merged again.
      found.push_back({batch, swap});
      if (split > dims && split > 3) found.push_back({batch, swap, true});
    }
  }
  for (std::size_t i = 0, plain = found.size(); bias != nullptr && i < plain; ++i)
    found.emplace_back(Arrangement(found[i])).adds_bias = true;
  return found;
}

std::vector<Shard> Source::shards(const Arrangement& how, std::size_t dims,
                                  const Batches& batches) const {
  const bool gathers = !pieces.front().features.empty();
  if (!gathers && how == Arrangement{} && first().shard_shape().size() == dims)
    return first().shards;
  std::vector<Shard> made;
  for (const Shard& shard : first().shards) {
    const auto microbatch = batches.microbatch_of.find({shard.stage_rank, shard.microbatch});
    if (microbatch == batches.microbatch_of.end() || shard.record->range.size() == 0) return {};
    auto dense = gathers ? gather_features(*this, shard) : Dense::of(shard);
    if (!dense || (how.adds_bias && !add_bias(*dense, *bias, shard)) ||
        !arrange(*dense, how, dims, batches.microbatches[microbatch->second].rows))
      return {};
    made.push_back(dense->as_shard(shard));
  }
  return made;
}

}  // namespace ttrace
