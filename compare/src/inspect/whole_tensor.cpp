#include "inspect/whole_tensor.h"

#include <algorithm>

namespace ttrace {
namespace {

bool is_stored_as(const ShardSum& sum, DType dtype) {
  const Term& first = sum.terms.front();
  return sum.terms.size() == 1 && first.weight == 1 && first.shard.record->dtype == dtype;
}

DType result_type(const Alignment& alignment, std::size_t replica, DType dtype) {
  if (dtype == DType::f64) return dtype;
  if (is_floating(dtype) && size_of(dtype) == 1) return DType::f32;
  for (const Assembly& assembly : alignment.candidate) {
    for (const Tile& tile : assembly.tiles) {
      if (!is_stored_as(tile.replica(replica), dtype))
        return is_floating(dtype) ? DType::f32 : DType::f64;
    }
  }
  return dtype;
}

void copy_overlap(const ShardSum& sum, const ElementRun& overlap, WholeTensor& whole) {
  const auto size = static_cast<std::int64_t>(size_of(whole.dtype));
  const auto target = whole.bytes.begin() + (overlap.whole * size);
  if (is_stored_as(sum, whole.dtype)) {
    std::copy_n(sum.terms.front().shard.at(overlap.candidate).data, overlap.size * size, target);
    return;
  }
  std::vector<double> values(static_cast<std::size_t>(overlap.size));
  sum.read(overlap.candidate, 1, values);
  std::ranges::copy(narrow(values, whole.dtype), target);
}

}  // namespace

WholeTensor build_whole(const Alignment& alignment, std::size_t part, std::size_t replica,
                        DType dtype) {
  const Assembly& frame = alignment.reference.at(part);
  WholeTensor whole{.dtype = result_type(alignment, replica, dtype), .shape = frame.shape};
  whole.bytes.resize(static_cast<std::size_t>(element_count(whole.shape)) * size_of(whole.dtype));
  for (const auto& link : alignment.links) {
    if (link.reference != part) continue;
    for (const Tile& source : alignment.candidate[link.candidate].tiles) {
      const auto put = [&](const ElementRun& o) {
        copy_overlap(source.replica(replica), o, whole);
      };
      for (const Tile& place : frame.tiles) alignment.visit(link, place, source, put);
    }
  }
  return whole;
}

}  // namespace ttrace
