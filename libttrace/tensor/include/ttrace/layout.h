#pragma once

#include <compare>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace ttrace {

using Shape = std::vector<std::int64_t>;

[[nodiscard]] std::int64_t element_count(const Shape& shape);
/// As in "[16, 2, 64]".
[[nodiscard]] std::string to_string(const Shape& shape);

/// A half-open range of indices.
struct Slice {
  std::int64_t begin = 0;
  std::int64_t end = 0;

  [[nodiscard]] std::int64_t size() const { return end - begin; }
  friend auto operator<=>(const Slice&, const Slice&) = default;
};

/// The lowest part of [0, extent) that no slice covers, if any.
/// Slices may come in any order and may overlap, as replicas do.
[[nodiscard]] std::optional<Slice> first_gap(std::span<const Slice> slices, std::int64_t extent);

/// For each dim, the ranges of the whole that a shard holds, in the shard's own order.
using Region = std::vector<std::vector<Slice>>;

/// How a tensor is distributed over one mesh axis, like a DTensor placement.
struct Split {
  enum class Kind : std::uint8_t {
    replicated,
    sliced,
    zigzag,  ///< Position i of n holds pieces i and 2n - 1 - i of 2n.
    sum,     ///< The whole is the sum over the axis.
    mean,
  };

  Kind kind = Kind::replicated;
  int dim = 0;  ///< Negative counts from the end.
  /// The relative sizes of fused parts that are each sliced on their own: {1, 1} for SwiGLU's gate
  /// and value, {4, 1, 1} for a grouped-query QKV. Empty for one contiguous, maybe uneven, cut.
  std::vector<int> sections;

  [[nodiscard]] bool cuts() const { return kind == Kind::sliced || kind == Kind::zigzag; }
  [[nodiscard]] bool partial() const { return kind == Kind::sum || kind == Kind::mean; }
  friend auto operator<=>(const Split&, const Split&) = default;
};

/// A rank's position on a mesh axis.
struct Coordinate {
  std::string axis;
  int index = 0;
  int size = 1;

  friend auto operator<=>(const Coordinate&, const Coordinate&) = default;
};

struct Placement {
  Coordinate at;
  Split split;

  friend auto operator<=>(const Placement&, const Placement&) = default;
};

/// Where one shard lies in the whole. The first placement shards the whole, the next that shard.
using Layout = std::vector<Placement>;

/// "replicated", "slice(1)", "slice(0,4:1:1)", "zigzag(0)", "sum" or "mean".
[[nodiscard]] std::string to_string(const Split& split);
/// As in "dp[0/2]=replicated tp[1/4]=slice(0,1:1)".
[[nodiscard]] std::string to_string(const Layout& layout);
/// The inverses of `to_string`. They throw `Error`.
[[nodiscard]] Split parse_split(std::string_view text);
[[nodiscard]] Layout parse_layout(std::string_view text);

/// What a shard holds of a whole of known shape, or nothing if the layout cannot cut that shape.
/// Uneven cuts follow `torch.chunk`.
[[nodiscard]] std::optional<Region> region_of(const Layout& layout, const Shape& whole);
[[nodiscard]] Shape shape_of(const Region& region);

struct LocalShape {
  Layout layout;
  Shape shape;
};

struct Tiling {
  Shape whole;
  std::vector<Region> regions;  ///< One for each shard.
};

/// The whole that shards of these shapes make up, or nothing if they do not fit together or one
/// is missing. Shards may be uneven. Their layouts must differ in the coordinates alone.
[[nodiscard]] std::optional<Tiling> tile(std::span<const LocalShape> shards);

}  // namespace ttrace
