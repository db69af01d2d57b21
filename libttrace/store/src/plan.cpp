#include "ttrace/plan.h"

#include <fmt/format.h>

#include <algorithm>

#include "ttrace/error.h"
#include "ttrace/trace.h"

namespace ttrace {
namespace {

/// Matches a prefix of `name` that ends at a dot, and returns its length. Each `*` matches as
/// little as it can. A mismatch extends only the last `*` so far, so the time is not exponential.
std::optional<std::size_t> match_prefix(std::string_view pattern, std::string_view name,
                                        std::vector<std::string_view>& stars) {
  std::string_view rest = pattern;
  std::size_t at = 0;
  std::size_t star_end = 0;
  while (!rest.empty() || (at < name.size() && name[at] != '.')) {
    if (at < name.size() && rest.starts_with('*')) {
      stars.push_back(name.substr(at, 1));
      star_end = ++at;
      pattern = rest = rest.substr(1);
    } else if (at < name.size() && rest.starts_with(name[at])) {
      ++at;
      rest.remove_prefix(1);
    } else if (!stars.empty() && star_end < name.size()) {
      stars.back() = name.substr(star_end - stars.back().size(), stars.back().size() + 1);
      at = ++star_end;
      rest = pattern;
    } else {
      return std::nullopt;
    }
  }
  return at;
}

/// A layout rule names no mesh axis, so the number of shards is inferred from the two shapes.
Layout layout_from_rule(const Split& split, const Shape& whole, const Shape& shape,
                        const Coordinate& world) {
  Layout layout;
  for (int count = 1; count <= world.size; ++count) {
    layout = {{{"rule", world.index % count, count}, split}};
    const auto region = region_of(layout, whole);
    if (world.size % count == 0 && region && shape_of(*region) == shape) break;
  }
  return layout;
}

/// The whole that a shard is part of, if a vocabulary is padded differently from the reference.
Shape padded_whole(Shape whole, const Layout& layout, const Shape& shape) {
  if (whole.empty() || shape.empty() || (layout.empty() && shape.front() < whole.front()))
    return whole;
  whole.front() = shape.front();
  for (const auto& [at, split] : layout)
    whole.front() *= split.cuts() && split.dim == 0 ? at.size : 1;
  return whole;
}

}  // namespace

std::optional<std::string> renamed(const Rename& rule, const std::string& name) {
  std::vector<std::string_view> stars;
  const auto length = match_prefix(rule.from, name, stars);
  if (!length) return std::nullopt;
  std::string result;
  std::size_t star = 0;
  for (const char letter : rule.to) {
    result += letter == '*' && star < stars.size() ? stars[star++] : std::string_view(&letter, 1);
  }
  return join_name(result, std::string_view(name).substr(std::min(*length + 1, name.size())));
}

void Plan::Writer::add_weight(const std::string& name, DType dtype, const Shape& shape,
                              const std::byte* values, const std::optional<Split>& split) {
  file_.add({.id = {.role = Role::weight, .path = name}, .dtype = dtype, .shape = shape}, values);
  if (split) header_.facts["layout:" + name] = to_string(*split);
}

void Plan::Writer::commit(const std::vector<Rename>& renames) {
  for (std::size_t i = 0; i < renames.size(); ++i) {
    header_.facts[fmt::format("rename_from:{}", i)] = renames[i].from;
    header_.facts[fmt::format("rename_to:{}", i)] = renames[i].to;
  }
  file_.commit(header_, {});
}

Plan::Plan(const std::filesystem::path& path) : file_(path) {
  file_.verify();
  for (const RecordView& record : file_.records()) weights_[record.id.path] = &record;
  const Header& header = file_.header();
  for (std::size_t i = 0; header.facts.contains(fmt::format("rename_from:{}", i)); ++i) {
    renames_.push_back({header.fact(fmt::format("rename_from:{}", i)),
                        header.fact(fmt::format("rename_to:{}", i))});
  }
}

std::string Plan::reference_name(const std::string& name) const {
  for (const Rename& rule : renames_) {
    if (auto other = renamed(rule, name)) return std::move(*other);
  }
  return name;
}

std::optional<Shape> Plan::shape_of_weight(const std::string& name) const {
  const auto found = weights_.find(reference_name(name));
  return found == weights_.end() ? std::nullopt : std::optional(found->second->shape);
}

std::optional<Plan::Part> Plan::weight(std::string name, Layout layout, const Shape& shape,
                                       int rank, int world_size) const {
  name = reference_name(name);
  if (!weights_.contains(name)) return std::nullopt;
  const RecordView& record = *weights_.at(name);
  if (const auto rule = file_.header().fact("layout:" + name); !rule.empty()) {
    layout = layout_from_rule(parse_split(rule), record.shape, shape, {"", rank, world_size});
  }
  auto region = region_of(layout, record.shape);
  if (!region || shape_of(*region) != shape)
    region = region_of(layout, padded_whole(record.shape, layout, shape));
  if (!region || shape_of(*region) != shape) {
    throw Error(
        fmt::format("cannot load the reference's {} on rank {}", name, rank),
        {fmt::format("it is {} there and {} here", to_string(record.shape), to_string(shape)),
         layout.empty() ? "nothing declares how it is sharded"
                        : "its layout does not explain that: " + to_string(layout)},
        "give it a layout in a rules file (--rules), or start both runs from one checkpoint");
  }
  const auto size = static_cast<std::int64_t>(size_of(record.dtype));
  Part part{record.dtype,
            std::vector<std::byte>(static_cast<std::size_t>(element_count(shape) * size))};
  for_each_contiguous_run(*region, record.shape, [&](auto whole, auto local, auto count) {
    const auto held = std::min<std::int64_t>(count, element_count(record.shape) - whole);
    if (held <= 0) return;  // Padding is zero.
    std::copy_n(file_.values(record).at(whole).data, held * size,
                part.bytes.begin() + (local * size));
  });
  return part;
}

Substitutes::Substitutes(const std::filesystem::path& path) : file_(path) {
  file_.verify();
  for (const RecordView& record : file_.records()) {
    const Call call =
        record.call_row < 0 ? Call{} : file_.calls().at(static_cast<std::size_t>(record.call_row));
    records_[{record.id, call.chunk, call.microbatch}] = &record;
  }
}

std::optional<Substitutes> Substitutes::open(const std::filesystem::path& folder, int step,
                                             int rank) {
  const auto path = step_path(folder / kSubstitutesFolder, step, rank);
  return std::filesystem::exists(path) ? std::optional(Substitutes(path)) : std::nullopt;
}

const RecordView* Substitutes::find(const Call& call, const TensorId& id) const {
  const auto found = records_.find({id, call.chunk, call.microbatch});
  return found == records_.end() ? nullptr : found->second;
}

}  // namespace ttrace
