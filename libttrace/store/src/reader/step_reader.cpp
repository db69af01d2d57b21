#include "step_reader.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <unordered_map>

#include "table_reader.h"
#include "ttrace/limits.h"
#include "ttrace/store.h"

namespace ttrace {
namespace {

using hdf5::Failure;
using hdf5::Table;

/// Takes a number off the front of a text.
template <typename Number>
bool take_number(std::string_view& text, Number& number) {
  const char* begin = std::to_address(text.begin());
  const auto [end, error] = std::from_chars(begin, begin + text.size(), number);
  text.remove_prefix(static_cast<std::size_t>(end - begin));
  return error == std::errc{};
}

void parse_shape(std::string_view text, Shape& shape) {
  shape.clear();
  if (text == "[]") return;
  std::string_view rest = text;
  for (std::string_view gap = "["; rest.starts_with(gap); gap = ", ") {
    rest.remove_prefix(gap.size());
    if (!take_number(rest, shape.emplace_back())) rest = {};
  }
  if (rest != "]" || shape.empty())
    throw Failure(fmt::format("'{}' is no shape", text.substr(0, 200)));
}

/// A column that no row uses may be absent.
std::optional<double> read_number(const Table::Column* column, std::size_t row) {
  const std::string_view text = column != nullptr ? column->text(row) : "";
  if (text.empty()) return std::nullopt;
  double number = 0;
  if (std::string_view rest = text; !take_number(rest, number) || !rest.empty())
    throw Failure(fmt::format("'{}' is no number", text.substr(0, 200)));
  return number;
}

Header read_header(const hdf5::Object& root, const Table& facts, const Table& axes) {
  const auto count = [&](const std::string& attribute) {
    const auto value = root.attribute(attribute);
    if (value > INT32_MAX) throw Failure(fmt::format("its {} is {}", attribute, value));
    return static_cast<int>(value);
  };
  Header header{.step = count("step"), .rank = count("rank"), .world_size = count("world_size")};
  for (std::size_t row = 0; row < facts.rows(); ++row)
    header.facts.emplace(facts.texts("key").text(row), facts.texts("value").text(row));
  header.run_id = header.fact("run_id");
  header.facts.erase("run_id");
  for (std::size_t row = 0; row < axes.rows(); ++row) {
    header.axes.push_back({std::string(axes.texts("axis").text(row)),
                           axes.numbers("index").small(row), axes.numbers("size").small(row)});
  }
  check_header(header);
  return header;
}

std::vector<Call> read_calls(const Table& table) {
  std::vector<Call> calls(table.rows());
  const auto fill = [&](const Table::Column& column, auto get, auto field) {
    for (std::size_t row = 0; row < calls.size(); ++row) calls[row].*field = (column.*get)(row);
  };
  fill(table.texts("module"), &Table::Column::text, &Call::module);
  fill(table.texts("type"), &Table::Column::text, &Call::type);
  fill(table.numbers("call"), &Table::Column::small, &Call::index);
  fill(table.numbers("microbatch"), &Table::Column::small, &Call::microbatch);
  fill(table.numbers("chunk"), &Table::Column::small, &Call::chunk);
  fill(table.numbers("parent"), &Table::Column::small, &Call::parent);
  fill(table.numbers("recomputed"), &Table::Column::small, &Call::recomputed);
  fill(table.numbers("entered"), &Table::Column::number, &Call::entered);
  fill(table.numbers("left"), &Table::Column::number, &Call::left);
  check_calls(calls);
  return calls;
}

/// Turns rows into records without allocating, since a step can have millions.
struct IndexReader {
  const Table& index;
  const Table::Column& module = index.texts("module");
  const Table::Column& role = index.texts("role");
  const Table::Column& path = index.texts("path");
  const Table::Column& call_row = index.numbers("call_row");
  const Table::Column& dtype = index.texts("dtype");
  const Table::Column& shape = index.texts("shape");
  const Table::Column& layout = index.texts("layout");
  const Table::Column& begin = index.numbers("begin");
  const Table::Column& end = index.numbers("end");
  const Table::Column& missing = index.texts("missing");
  const Table::Column* scale = index.find("scale", true);
  const Table::Column* replaced = index.find("replaced", true);
  const Table::Column& dataset = index.numbers("dataset");
  const Table::Column& offset = index.numbers("offset");
  const Table::Column& hash = index.numbers("xxh3");
  std::unordered_map<std::string_view, Layout> layouts;
  Record record;

  const Record& read(std::size_t row, int step, std::span<const Call> calls) {
    const auto known_role = parse_role(role.text(row));
    const auto known_dtype = parse_dtype(dtype.text(row));
    if (!known_role || !known_dtype)
      throw Failure(fmt::format("tensor {} has an unknown role or dtype", row));
    const auto [parsed, is_new] = layouts.try_emplace(layout.text(row));
    if (is_new) parsed->second = parse_layout(parsed->first);
    record.id.step = step;
    record.id.module = module.text(row);
    record.id.role = *known_role;
    record.id.path = path.text(row);
    record.call_row = call_row.small(row);
    record.dtype = *known_dtype;
    parse_shape(shape.text(row), record.shape);
    record.layout = parsed->second;
    record.flat = Slice{begin.number(row), end.number(row)};
    record.missing = missing.text(row);
    record.scale = read_number(scale, row);
    record.replaced = read_number(replaced, row);
    record.dataset = dataset.small(row);
    record.offset = offset.number(row);
    record.checksum = static_cast<std::uint64_t>(hash.number(row));
    check_record(record, calls);
    if (record.flat == Slice{0, element_count(record.shape)}) record.flat.reset();
    const Call* call = record.call_row < 0 ? nullptr : &calls[record.call_row];
    record.id.call = call != nullptr ? call->index : 0;
    record.id.recomputed = call != nullptr && call->recomputed;
    return record;
  }
};

/// We find values by the index alone. Other programs find them by the datasets, so those are
/// checked too, and have to agree with it.
class Datasets {
 public:
  Datasets(hdf5::Source& source, const hdf5::Link& group) : source_(source) {
    auto links = hdf5::read_links(source, hdf5::read_object(source, group.address));
    std::ranges::sort(links, {}, &hdf5::Link::address);
    extents_.resize(links.size());
    for (const auto& [name, address] : links) {
      const auto values = hdf5::read_object(source, address).values;
      std::size_t number = 0;
      std::string_view rest = name;
      if (!values || !take_number(rest, number) || !rest.empty() || number >= links.size())
        throw Failure(fmt::format("'tensors/{}' is none of its tensors", name.substr(0, 200)));
      extents_[number] = *values;
    }
  }

  void check(const Record& record) const {
    const auto offset = static_cast<std::uint64_t>(record.offset);
    const auto bytes = static_cast<std::uint64_t>(record.bytes());
    if (!source_.holds(offset, bytes) || offset % size_of(record.dtype) != 0)
      throw Failure(fmt::format("{} lies outside the file", to_string(record.id)));
    if (!record.missing.empty()) return;
    const auto number = static_cast<std::size_t>(record.dataset);
    const auto holds = [&](const hdf5::Extent& dataset) {
      return offset >= dataset.address && offset - dataset.address + bytes <= dataset.size;
    };
    if (number >= extents_.size() || (bytes > 0 && !holds(extents_[number]))) {
      throw Failure(fmt::format("its index and its datasets disagree on {}", to_string(record.id)));
    }
  }

 private:
  const hdf5::Source& source_;
  std::vector<hdf5::Extent> extents_;  ///< By the datasets' names, which count from 0.
};

StepTables read_tables(hdf5::Source& source, const hdf5::Object& root, const RecordVisitor& visit) {
  const auto links = hdf5::read_links(source, root);
  const auto link = [&](std::string_view name) -> const hdf5::Link& {
    const auto found = std::ranges::find(links, name, &hdf5::Link::name);
    if (found == links.end()) throw Failure(fmt::format("it lacks '{}'", name));
    return *found;
  };
  const Table facts(source, link("facts"));
  const Table axes(source, link("axes"));
  const Table calls(source, link("calls"));
  const Table index(source, link("index"));
  const std::array digests = {facts.digest(), axes.digest(), calls.digest(), index.digest()};
  StepTables tables{read_header(root, facts, axes), read_calls(calls),
                    checksum(std::as_bytes(std::span(digests)))};
  const Datasets datasets(source, link("tensors"));
  IndexReader reader{index};
  for (std::size_t row = 0; row < index.rows(); ++row) {
    const Record& record = reader.read(row, tables.header.step, tables.calls);
    datasets.check(record);
    visit(record, index.rows());
  }
  return tables;
}

}  // namespace

StepTables read_step(const InputFile& file, const RecordVisitor& visit) {
  std::uint64_t format = 0;
  try {
    hdf5::Source source(file);
    const hdf5::Object root = hdf5::read_root(source);
    format = root.attribute("ttrace_format");
    if (format == kTraceFormat) return read_tables(source, root, visit);
  } catch (const Error& error) {
    const Problem& problem = error.problem();
    throw damaged_file(
        file.path(),
        problem.summary + (problem.evidence.empty() ? "" : ": " + problem.evidence.front()));
  } catch (const Failure& failure) {
    throw damaged_file(file.path(), failure.what());
  }
  throw newer_file(file.path(), format);
}

}  // namespace ttrace
