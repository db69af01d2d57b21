#include "step_reader.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <unordered_map>
#include <utility>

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

DType read_twin_dtype(const Table::Column* column, std::size_t row) {
  const std::string_view text = column != nullptr ? column->text(row) : "";
  const auto dtype = text.empty() ? DType::f64 : parse_dtype(text);
  if (!dtype || !is_floating(*dtype))
    throw Failure(fmt::format("'{}' is no floating-point dtype", text.substr(0, 200)));
  return *dtype;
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
                           axes.numbers("index").int32(row), axes.numbers("size").int32(row)});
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
  fill(table.numbers("call"), &Table::Column::int32, &Call::index);
  fill(table.numbers("microbatch"), &Table::Column::int32, &Call::microbatch);
  fill(table.numbers("chunk"), &Table::Column::int32, &Call::chunk);
  fill(table.numbers("parent"), &Table::Column::int32, &Call::parent);
  fill(table.numbers("recomputed"), &Table::Column::int32, &Call::recomputed);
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
  const Table::Column* real_dtype = index.find("real_dtype", true);
  const Table::Column* digits = index.find("digits", true);
  const Table::Column* lineage = index.find("lineage", true);
  const Table::Column* precision = index.find("precision", true);
  const Table::Column* sketch = index.find("sketch", true);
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
    record.call_row = call_row.int32(row);
    record.dtype = *known_dtype;
    parse_shape(shape.text(row), record.shape);
    record.layout = parsed->second;
    record.flat = Slice{begin.number(row), end.number(row)};
    record.missing = missing.text(row);
    record.scale = read_number(scale, row);
    record.replaced = read_number(replaced, row);
    record.twin = {read_twin_dtype(real_dtype, row), read_twin_dtype(digits, row),
                   read_twin_dtype(lineage, row), read_twin_dtype(precision, row)};
    record.sketch = parse_sketch_form(sketch != nullptr ? sketch->text(row) : "");
    record.offset = offset.number(row);
    record.checksum = static_cast<std::uint64_t>(hash.number(row));
    check_record(record, calls);
    const Call* call = record.call_row < 0 ? nullptr : &calls[record.call_row];
    record.id.call = call != nullptr ? call->index : 0;
    record.id.recomputed = call != nullptr && call->recomputed;
    return record;
  }
};

/// Where each dataset in `tensors` lies, by its name, which is a number that counts from 0.
std::vector<hdf5::Extent> read_extents(hdf5::Source& source, const hdf5::Link& group) {
  auto links = hdf5::read_links(source, hdf5::read_object(source, group.address));
  std::ranges::sort(links, {}, &hdf5::Link::address);
  std::vector<hdf5::Extent> extents(links.size());
  for (const auto& [name, address] : links) {
    const auto values = hdf5::read_object(source, address).values;
    std::size_t number = 0;
    std::string_view rest = name;
    if (!values || !take_number(rest, number) || !rest.empty() || number >= links.size())
      throw Failure(fmt::format("'tensors/{}' is none of its tensors", name.substr(0, 200)));
    if (source.holds(values->address, values->size)) extents[number] = *values;
  }
  return extents;
}

/// Checks that each tensor lies in the dataset that the index names. `h5repack` moves datasets and
/// leaves the index as it was, so the tensors of a dataset that has moved get new offsets.
void locate_values(std::vector<RecordView>& records, const Table::Column& dataset,
                   std::span<const hdf5::Extent> extents) {
  const auto require = [](bool holds, const RecordView& record) {
    if (holds) return;
    throw Failure(fmt::format("its index and its datasets disagree on {}", to_string(record.id)));
  };
  std::vector<Slice> indexed(extents.size(), {INT64_MAX, 0});  // What each one's tensors span.
  for (std::size_t row = 0; row < records.size(); ++row) {
    RecordView& record = records[row];
    const auto number = static_cast<std::size_t>(dataset.number(row));
    require(number < extents.size() || !record.missing.empty(), record);
    if (record.bytes() == 0) record.offset = 0;
    require(record.offset >= 0 && record.offset <= INT64_MAX - record.bytes(), record);
    if (record.bytes() == 0) continue;
    Slice& span = indexed[number];
    span = {std::min(span.begin, record.offset),
            std::max(span.end, record.offset + record.bytes())};
    require(std::cmp_less_equal(span.size(), extents[number].size), record);
  }
  for (std::size_t row = 0; row < records.size(); ++row) {
    if (records[row].bytes() == 0) continue;
    const auto [address, size] = extents[dataset.number(row)];
    const auto [begin, end] = indexed[dataset.number(row)];
    if (std::cmp_less(begin, address) || std::cmp_greater(end, address + size))
      records[row].offset += static_cast<std::int64_t>(address) - begin;
  }
}

StepTables read_tables(hdf5::Source& source, const hdf5::Object& root, RecordPool& pool) {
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
  StepTables tables{read_header(root, facts, axes), &pool.add(read_calls(calls)),
                    checksum(std::as_bytes(std::span(digests)))};
  IndexReader reader{index};
  tables.records.reserve(index.rows());
  for (std::size_t row = 0; row < index.rows(); ++row)
    tables.records.push_back(pool.add(reader.read(row, tables.header.step, *tables.calls)));
  locate_values(tables.records, index.numbers("dataset"), read_extents(source, link("tensors")));
  // Last, so that compression or chunking, which also cause this, are named instead.
  if (!std::ranges::all_of(std::array{&facts, &axes, &calls, &index}, &Table::checksummed))
    throw hdf5::Rewritten("its tables have HDF5 headers without checksums");
  return tables;
}

}  // namespace

StepTables read_step(const InputFile& file, RecordPool& pool) {
  std::uint64_t format = 0;
  try {
    hdf5::Source source(file);
    const hdf5::Object root = hdf5::read_root(source);
    format = root.attribute("ttrace_format");
    if (format >= 1 && format <= kTraceFormat) return read_tables(source, root, pool);
  } catch (const Error& error) {
    const Problem& problem = error.problem();
    throw damaged_file(
        file.path(),
        problem.summary + (problem.evidence.empty() ? "" : ": " + problem.evidence.front()));
  } catch (const hdf5::Rewritten& failure) {
    throw Error(
        fmt::format("{} was rewritten in a form that ttrace cannot read", file.path().string()),
        {failure.what()},
        "use the original, or convert it with `h5repack --low=1 -f NONE -l CONTI IN OUT`");
  } catch (const Failure& failure) {
    throw damaged_file(file.path(), failure.what());
  }
  throw newer_file(file.path(), format, kTraceFormat);
}

}  // namespace ttrace
