#include "translate/dense.h"

#include <algorithm>

#include "graph/whole_reader.h"
#include "ttrace/difference.h"

namespace ttrace {
namespace {

std::int64_t elements_after(const Shape& shape, std::size_t dim) {
  return element_count({shape.begin() + static_cast<std::ptrdiff_t>(dim) + 1, shape.end()});
}

}  // namespace

Dense Dense::filled(Shape shape, double value) {
  const auto count = static_cast<std::size_t>(element_count(shape));
  return {std::move(shape), std::vector(count, value)};
}

Dense Dense::of(const Shard& shard) {
  Dense dense = filled(shard.record->shape, 0);
  const Slice range = shard.record->range;
  ShardSum{.terms = {{shard, 1 / shard.record->scale.value_or(1)}}}.read(
      range.begin, 1, std::span(dense.values).subspan(range.begin, range.size()));
  return dense;
}

Dense Dense::of(Assembly whole, std::size_t replica) {
  for (Tile& tile : whole.tiles) tile.replicas = {ShardSum(tile.replica(replica))};
  WholeReader reader(std::move(whole));
  const auto values = reader.read({0, element_count(reader.shape())});
  return {reader.shape(), {values.begin(), values.end()}};
}

Dense Dense::swapped(std::size_t dim) const {
  Dense out{shape};
  std::swap(out.shape[dim], out.shape[dim + 1]);
  out.values.reserve(values.size());
  const auto inner = elements_after(shape, dim + 1);
  const auto block = shape[dim] * shape[dim + 1] * inner;
  for (auto from = values.begin(); from != values.end(); from += block) {
    for (std::int64_t j = 0; j < shape[dim + 1]; ++j) {
      for (std::int64_t i = 0; i < shape[dim]; ++i)
        std::copy_n(from + (((i * shape[dim + 1]) + j) * inner), inner, back_inserter(out.values));
    }
  }
  return out;
}

Dense Dense::gathered(std::size_t dim, std::span<const std::int64_t> indices) const {
  Dense out{shape};
  out.shape[dim] = std::ssize(indices);
  out.values.reserve(static_cast<std::size_t>(element_count(out.shape)));
  const auto inner = elements_after(shape, dim);
  for (auto from = values.begin(); from != values.end(); from += shape[dim] * inner) {
    for (const auto index : indices)
      std::copy_n(from + (index * inner), inner, back_inserter(out.values));
  }
  return out;
}

Shard Dense::as_shard(Shard like) const {
  const RecordView& old = *like.record;
  const DType dtype = is_floating(old.dtype) && size_of(old.dtype) == 1 ? DType::f32 : old.dtype;
  auto made = std::make_shared<DerivedValues>(
      DerivedValues{shape,
                    is_activation(old.id.role) ? old.layout : Layout(),
                    {0, std::ssize(values)},
                    narrow(values, dtype)});
  std::erase_if(made->layout, [](const Placement& placement) { return placement.split.cuts(); });
  like.record = &made->record.emplace(RecordView{.id = old.id,
                                                 .shape = made->shape,
                                                 .layout = made->layout,
                                                 .range = made->range,
                                                 .missing = old.missing,
                                                 .scale = made->scale,
                                                 .replaced = old.replaced,
                                                 .checksum = values_checksum(made->bytes),
                                                 .call_row = old.call_row,
                                                 .dtype = dtype,
                                                 .twin = old.twin});
  like.derived = std::move(made);
  return like;
}

}  // namespace ttrace
