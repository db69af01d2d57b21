#include "ttrace/limits.h"

#include <fmt/format.h>

#include <algorithm>

#include "ttrace/error.h"

namespace ttrace {
namespace {

[[noreturn]] void refuse(std::string what) {
  throw Error(std::move(what), {}, "capture less, with include=, exclude= or level=");
}

void check_range(std::int64_t value, std::int64_t min, std::int64_t max, std::string_view what) {
  if (value < min) refuse(fmt::format("{} is {}", what, value));
  if (value > max) refuse(fmt::format("{} is {}, past the limit of {}", what, value, max));
}

void check_text(const std::string& text, std::int64_t max = kMaxNameBytes) {
  if (std::ssize(text) <= max) return;
  refuse(fmt::format("'{}...' has {} bytes, past the limit of {}", text.substr(0, 40), text.size(),
                     max));
}

void check_coordinate(const Coordinate& at) {
  check_text(at.axis);
  check_range(at.size, 1, kMaxRanks, "the size of an axis");
  check_range(at.index, 0, at.size - 1, "the position on an axis");
}

void check_layout(const Layout& layout) {
  check_range(std::ssize(layout), 0, kMaxAxes, "the number of a layout's axes");
  std::int64_t parts = 1;
  for (const auto& [at, split] : layout) {
    check_coordinate(at);
    if (at.axis.starts_with(' ') || at.axis.find_first_of("[\0", 0, 2) != std::string::npos)
      refuse(fmt::format("'{}' cannot name an axis", at.axis));
    check_range(split.dim, -kMaxDims, kMaxDims - 1, "the dim that a layout cuts");
    check_range(std::ssize(split.sections), 0, kMaxSections, "the number of fused parts");
    if (split.kind == Split::Kind::zigzag && !split.sections.empty())
      refuse("a zigzag layout has no fused parts");
    for (const int section : split.sections)
      check_range(section, 1, INT32_MAX, "the size of a fused part");
    if (split.cuts()) parts *= at.size;
    check_range(parts, 1, kMaxRanks, "the number of a layout's parts");
  }
}

void check_shape(const Shape& shape) {
  check_range(std::ssize(shape), 0, kMaxDims, "the number of a tensor's dims");
  std::int64_t count = 1;
  for (const auto extent : shape) {
    if (extent < 0 || extent > kMaxElements / count) {
      refuse(fmt::format("the shape {} is past the limit of {} elements", to_string(shape),
                         kMaxElements));
    }
    count *= std::max<std::int64_t>(extent, 1);
  }
}

}  // namespace

void check_header(const Header& header) {
  check_range(header.step, 0, INT32_MAX - 1, "the step");
  check_range(header.world_size, 1, kMaxRanks, "the number of ranks");
  check_range(header.rank, 0, header.world_size - 1, "the rank");
  check_range(std::ssize(header.axes), 0, kMaxAxes, "the number of the mesh's axes");
  std::ranges::for_each(header.axes, check_coordinate);
  check_text(header.run_id);
  for (const auto& [key, value] : header.facts) {
    check_text(key, kMaxFactBytes);
    check_text(value, kMaxFactBytes);
  }
}

void check_calls(std::span<const Call> calls) {
  std::vector<int> depths;
  depths.reserve(calls.size());
  for (const Call& call : calls) {
    check_text(call.module);
    check_text(call.type);
    check_range(call.index, 0, kMaxRepeats - 1, "the number of a module's call");
    check_range(call.microbatch, 0, kMaxRepeats - 1, "the number of a microbatch");
    check_range(call.chunk, 0, kMaxChunks - 1, "the number of a pipeline chunk");
    check_range(call.parent, -1, std::ssize(depths) - 1, "the row of a call's parent");
    depths.push_back(call.parent < 0 ? 1 : depths[static_cast<std::size_t>(call.parent)] + 1);
    check_range(depths.back(), 1, kMaxCallDepth, "the depth of a call");
  }
}

void check_record(const Record& record, std::span<const Call> calls) {
  for (const std::string* text : {&record.id.module, &record.id.path, &record.missing})
    check_text(*text);
  check_shape(record.shape);
  check_layout(record.layout);
  const Slice stored = record.stored();
  check_range(stored.end, 0, element_count(record.shape), "the end of a stored range");
  check_range(stored.begin, 0, stored.end, "the start of a stored range");
  if (record.sketch) {
    check_range(record.sketch.row_dims, 1, std::ssize(record.shape), "the dims of a sketch's row");
    check_range(stored.size(), std::max<int>(record.sketch.samples, 1), kMaxElements,
                "the number of a sketch's elements");
  }
  const bool of_call = is_activation(record.id.role);
  check_range(record.call_row, of_call ? 0 : -1, of_call ? std::ssize(calls) - 1 : -1,
              "the row of a tensor's call");
  if (of_call && calls[static_cast<std::size_t>(record.call_row)].module != record.id.module)
    refuse(fmt::format("{} belongs to another module's call", to_string(record.id)));
}

}  // namespace ttrace
