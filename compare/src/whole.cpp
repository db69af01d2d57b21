#include "whole.h"

#include <algorithm>

namespace ttrace {
namespace {

/// A tensor of at most this many elements, such as token ids, is read whole and kept.
constexpr std::int64_t kReadAtOnce = 1 << 20;

bool is_stored_as(const Piece& piece, DType dtype) {
  const Term& first = piece.terms.front();
  return piece.terms.size() == 1 && first.weight == 1 && first.shard.record->dtype == dtype;
}

DType result_type(const Alignment& alignment, std::size_t copy, DType dtype) {
  if (dtype == DType::f64) return dtype;
  if (is_floating(dtype) && size_of(dtype) == 1) return DType::f32;
  for (const Assembly& assembly : alignment.candidate) {
    for (const Slot& slot : assembly.slots) {
      if (!is_stored_as(slot.version(copy), dtype))
        return is_floating(dtype) ? DType::f32 : DType::f64;
    }
  }
  return dtype;
}

void copy_overlap(const Piece& piece, const Overlap& overlap, WholeTensor& whole) {
  const auto size = static_cast<std::int64_t>(size_of(whole.dtype));
  const auto target = whole.bytes.begin() + (overlap.whole * size);
  if (is_stored_as(piece, whole.dtype)) {
    std::copy_n(piece.terms.front().shard.at(overlap.candidate).data, overlap.size * size, target);
    return;
  }
  std::vector<double> values(static_cast<std::size_t>(overlap.size));
  piece.read(overlap.candidate, 1, values);
  std::ranges::copy(narrow(values, whole.dtype), target);
}

}  // namespace

WholeReader::WholeReader(Assembly assembly) : assembly_(std::move(assembly)) {
  const Slot whole = whole_slot(shape());
  const Box box = common_box(shape(), shape());
  for (const Slot& slot : assembly_.slots) walks_.emplace_back(whole, slot, shape(), box);
}

std::span<const double> WholeReader::read(Slice range) {
  if (range.begin < loaded_.begin || range.end > loaded_.end) {
    const auto count = element_count(shape());
    loaded_ = count <= kReadAtOnce ? Slice{0, count} : range;
    values_.resize(static_cast<std::size_t>(loaded_.size()));
    for (std::size_t s = 0; s < walks_.size(); ++s) {
      walks_[s].visit(loaded_, [&](const Overlap& o) {
        assembly_.slots[s].versions.front().read(
            o.candidate, 1,
            std::span(values_).subspan(static_cast<std::size_t>(o.whole - loaded_.begin),
                                       static_cast<std::size_t>(o.size)));
      });
    }
  }
  return std::span(values_).subspan(static_cast<std::size_t>(range.begin - loaded_.begin),
                                    static_cast<std::size_t>(range.size()));
}

WholeTensor build_whole(const Alignment& alignment, std::size_t part, std::size_t copy,
                        DType dtype) {
  const Assembly& frame = alignment.reference.at(part);
  WholeTensor whole{.dtype = result_type(alignment, copy, dtype), .shape = frame.shape};
  whole.bytes.resize(static_cast<std::size_t>(element_count(whole.shape)) * size_of(whole.dtype));
  for (const auto& link : alignment.links) {
    if (link.reference != part) continue;
    for (const Slot& source : alignment.candidate[link.candidate].slots) {
      const auto put = [&](const Overlap& o) { copy_overlap(source.version(copy), o, whole); };
      for (const Slot& place : frame.slots) {
        for (const Box& box : link.boxes) for_each_overlap(place, source, frame.shape, box, put);
      }
    }
  }
  return whole;
}

}  // namespace ttrace
