#include "ttrace/held_step.h"

#include "broadcast.h"

namespace ttrace {

template <typename T, typename... Types>
concept OneOf = (std::same_as<std::remove_const_t<T>, Types> || ...);

// The members of each struct, in the order in which they travel.
auto members(OneOf<Slice> auto& s) { return std::tie(s.begin, s.end); }
auto members(OneOf<Coordinate> auto& c) { return std::tie(c.axis, c.index, c.size); }
auto members(OneOf<Placement> auto& p) {
  return std::tie(p.at, p.split.kind, p.split.dim, p.split.sections);
}
auto members(OneOf<Header> auto& h) {
  return std::tie(h.run_id, h.step, h.rank, h.world_size, h.axes, h.facts);
}
auto members(OneOf<Call> auto& c) {
  return std::tie(c.module, c.type, c.index, c.microbatch, c.chunk, c.parent, c.recomputed,
                  c.entered, c.left);
}
auto members(OneOf<SketchForm> auto& s) {
  return std::tie(s.row_dims, s.width, s.samples, s.rounded);
}
auto members(OneOf<Record> auto& r) {
  return std::tie(r.id.step, r.id.module, r.id.call, r.id.role, r.id.path, r.id.recomputed,
                  r.call_row, r.dtype, r.shape, r.layout, r.flat, r.missing, r.scale, r.replaced,
                  r.sketch, r.checksum);
}

template <typename T>
concept Sent = requires(T& value) { members(value); };

/// A struct is an array of its members, with null for an empty `std::optional`.
void to_json(nlohmann::json& array, const Sent auto& value) {
  const auto put = [&](const auto& member) {
    if constexpr (requires { member.has_value(); }) {
      array.push_back(member ? nlohmann::json(*member) : nlohmann::json());
    } else {
      array.emplace_back(member);
    }
  };
  std::apply([&](const auto&... all) { (put(all), ...); }, members(value));
}

void from_json(const nlohmann::json& array, Sent auto& value) {
  std::size_t next = 0;
  const auto take = [&](auto& member) {
    const nlohmann::json& item = array.at(next++);
    if constexpr (requires { member.has_value(); }) {
      if (!item.is_null()) item.get_to(member.emplace());
    } else {
      item.get_to(member);
    }
  };
  std::apply([&](auto&... all) { (take(all), ...); }, members(value));
}

void broadcast_tables(Communicator& communicator, int root, HeldStep& step) {
  if (communicator.size() == 1) return;
  broadcast_fields(communicator, root, step.header, step.calls, step.records);
}

}  // namespace ttrace
