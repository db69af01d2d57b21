#include "graph/whole_reader.h"

namespace ttrace {
namespace {

/// A tensor of at most this many elements, such as token ids, is read whole and kept.
constexpr std::int64_t kReadAtOnce = 1 << 20;

}  // namespace

WholeReader::WholeReader(Assembly assembly) : assembly_(std::move(assembly)) {
  const Tile whole = whole_tile(shape());
  const Box box = common_box(shape(), shape());
  for (const Tile& tile : assembly_.tiles) intersections_.emplace_back(whole, tile, shape(), box);
}

std::span<const double> WholeReader::read(Slice range) {
  if (range.begin < loaded_.begin || range.end > loaded_.end) {
    const auto count = element_count(shape());
    loaded_ = count <= kReadAtOnce ? Slice{0, count} : range;
    values_.resize(static_cast<std::size_t>(loaded_.size()));
    for (std::size_t s = 0; s < intersections_.size(); ++s) {
      intersections_[s].visit(loaded_, [&](const ElementRun& o) {
        assembly_.tiles[s].replicas.front().read(
            o.candidate, 1,
            std::span(values_).subspan(static_cast<std::size_t>(o.whole - loaded_.begin),
                                       static_cast<std::size_t>(o.size)));
      });
    }
  }
  return std::span(values_).subspan(static_cast<std::size_t>(range.begin - loaded_.begin),
                                    static_cast<std::size_t>(range.size()));
}

}  // namespace ttrace
