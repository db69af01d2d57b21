#include "sharding_oracle.h"

#include <algorithm>
#include <numeric>

namespace ttrace::test {
namespace {

using Kind = Split::Kind;

constexpr std::int64_t kMaxElements = 1500;

std::size_t dim_cut_by(const Split& split, std::size_t dims) {
  return static_cast<std::size_t>(split.dim + static_cast<int>(dims)) % dims;
}

int section_units(const Split& split) {
  return std::accumulate(split.sections.begin(), split.sections.end(), 0);
}

std::int64_t owner(const Split& split, int size, std::int64_t extent, std::int64_t index) {
  if (split.kind == Kind::zigzag) return std::min(index, extent - 1 - index) * 2 * size / extent;
  for (const int section : split.sections) {
    const auto length = extent * section / section_units(split);
    if (index < length) return index * size / length;
    index -= length;
  }
  std::int64_t chunk = 1;
  while (chunk * size < extent) ++chunk;
  return index / chunk;
}

std::vector<Dense> partial_terms(const Dense& tensor, int size, bool mean, Random random) {
  std::vector<Dense> terms = {tensor};
  for (double& number : terms.front().numbers) number *= mean ? size : 1;
  while (std::ssize(terms) < size) {
    terms.push_back(random_dense(random, tensor.shape));
    for (std::size_t i = 0; i < tensor.numbers.size(); ++i) {
      terms.front().numbers[i] -= terms.back().numbers[i];
    }
  }
  return terms;
}

std::vector<Dense> spread(const Dense& tensor, const Placement& axis, std::size_t level) {
  const int size = axis.at.size;
  const Split& split = axis.split;
  if (split.partial()) {
    return partial_terms(tensor, size, split.kind == Kind::mean, Random(~level));
  }
  std::vector<Dense> parts(static_cast<std::size_t>(size), tensor);
  if (!split.cuts()) return parts;
  const auto dim = dim_cut_by(split, tensor.shape.size());
  std::vector<std::vector<std::int64_t>> owned(parts.size());
  for (std::int64_t index = 0; index < tensor.shape[dim]; ++index) {
    owned.at(static_cast<std::size_t>(owner(split, size, tensor.shape[dim], index)))
        .push_back(index);
  }
  for (std::size_t i = 0; i < parts.size(); ++i) parts[i] = take(tensor, dim, owned[i]);
  return parts;
}

Split random_split(Random& random, const Repertoire& repertoire, int dims) {
  Split split{.kind = random.pick(repertoire.kinds)};
  if (!split.cuts()) return split;
  split.dim = random.between(-dims, dims - 1);
  const std::vector<std::vector<int>> fused = {{1, 1}, {1, 1, 1}, {2, 1, 1}, {4, 1, 1}};
  if (split.kind == Kind::sliced && random.between(0, 2) == 0) {
    split.sections = random.pick(fused);
    if (!repertoire.inferable) split.sections.back() = random.between(1, 3);
  }
  return split;
}

bool is_contiguous(const Split& split) {
  return split.kind == Kind::sliced && split.sections.empty();
}

std::optional<Sharding> try_sharding(Random& random, const Repertoire& repertoire, int axes) {
  const int dims = random.between(1, 3);
  Sharding sharding;
  for (int dim = 0; dim < dims; ++dim) sharding.whole.push_back(random.between(1, 4));
  // From the innermost axis outwards, each cut makes its dim long enough.
  enum class Cut : std::uint8_t { none, contiguous, strided };
  std::vector<Cut> inner(sharding.whole.size(), Cut::none);
  int ranks = 1;
  for (int axis = axes; axis-- > 0;) {
    const int size = random.between(2, 4);
    const Split split = random_split(random, repertoire, dims);
    sharding.mesh.insert(sharding.mesh.begin(), {{"axis" + std::to_string(axis), 0, size}, split});
    ranks *= size;
    if (!split.cuts()) continue;
    const auto dim = dim_cut_by(split, sharding.whole.size());
    if (repertoire.inferable && inner[dim] != Cut::none &&
        (inner[dim] == Cut::strided || !split.sections.empty())) {
      return std::nullopt;
    }
    auto& extent = sharding.whole[dim];
    extent *= size * (split.kind == Kind::zigzag ? 2 : std::max(section_units(split), 1));
    if (!is_contiguous(split)) inner[dim] = Cut::strided;
    if (inner[dim] == Cut::strided) continue;
    inner[dim] = Cut::contiguous;
    extent -= random.between(0, size - 1);  // Uneven, down to shards that are empty.
  }
  const auto count = element_count(sharding.whole);
  if (ranks > repertoire.most_ranks || count > kMaxElements || count < 6) return std::nullopt;
  return sharding;
}

}  // namespace

Dense random_dense(Random& random, const Shape& shape) {
  Dense tensor{shape, std::vector<double>(static_cast<std::size_t>(element_count(shape)))};
  for (double& number : tensor.numbers) number = random.between(-1000, 1000);
  return tensor;
}

Dense take(const Dense& tensor, std::size_t dim, const std::vector<std::int64_t>& indices) {
  std::int64_t outer = 1;
  std::int64_t inner = 1;
  for (std::size_t d = 0; d < tensor.shape.size(); ++d) {
    if (d != dim) (d < dim ? outer : inner) *= tensor.shape[d];
  }
  Dense part{tensor.shape};
  part.shape[dim] = std::ssize(indices);
  for (std::int64_t block = 0; block < outer; ++block) {
    for (const auto index : indices) {
      const auto first = tensor.numbers.begin() + (((block * tensor.shape[dim]) + index) * inner);
      part.numbers.insert(part.numbers.end(), first, first + inner);
    }
  }
  return part;
}

Sharding random_sharding(Random& random, const Repertoire& repertoire) {
  const int axes = random.between(1, 3);
  while (true) {
    if (auto sharding = try_sharding(random, repertoire, axes)) return *sharding;
  }
}

std::string describe(const Sharding& sharding) {
  return to_string(sharding.whole) + " by " + to_string(sharding.mesh);
}

std::vector<Held> shard(const Dense& whole, const Layout& mesh) {
  std::vector<Held> ranks = {{mesh, whole}};
  for (std::size_t level = 0; level < mesh.size(); ++level) {
    std::vector<Held> finer;
    for (const Held& held : ranks) {
      int index = 0;
      for (Dense& part : spread(held.tensor, mesh[level], level)) {
        finer.push_back({held.layout, std::move(part)});
        finer.back().layout[level].at.index = index++;
      }
    }
    ranks = std::move(finer);
  }
  return ranks;
}

}  // namespace ttrace::test
