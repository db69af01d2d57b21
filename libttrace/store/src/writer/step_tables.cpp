#include "step_tables.h"

#include <fmt/format.h>

#include <algorithm>
#include <functional>

#include "hdf5_handle.h"
#include "ttrace/limits.h"
#include "ttrace/store.h"

namespace ttrace {
namespace {

using hdf5::check;
using hdf5::Handle;

void write_attribute(hid_t object, const char* name, std::uint64_t value) {
  const Handle space(H5Screate(H5S_SCALAR));
  Handle attribute(H5Acreate2(object, name, H5T_STD_U64LE, space, H5P_DEFAULT, H5P_DEFAULT));
  check(H5Awrite(attribute, H5T_NATIVE_UINT64, &value));
  attribute.close();
}

/// One field of a table's rows: a 64-bit integer, or UTF-8 text that is padded to the longest.
struct ColumnBytes {
  const char* name;
  bool is_text;
  std::size_t width = 1;
  std::vector<std::string> cells;
};

template <typename Items, typename Field>
ColumnBytes column(const char* name, const Items& items, Field field) {
  constexpr bool kNumber =
      std::is_integral_v<std::decay_t<decltype(std::invoke(field, *items.begin()))>>;
  ColumnBytes result{name, !kNumber, kNumber ? sizeof(std::int64_t) : 1};
  for (const auto& item : items) {
    if constexpr (kNumber) {
      const auto number = static_cast<std::int64_t>(std::invoke(field, item));
      result.cells.emplace_back(reinterpret_cast<const char*>(&number), sizeof(number));
    } else {
      result.cells.emplace_back(std::invoke(field, item));
      result.width = std::max(result.width, result.cells.back().size());
    }
  }
  return result;
}

void write_table(hid_t file, const char* name, std::initializer_list<ColumnBytes> columns) {
  const hsize_t rows = columns.begin()->cells.size();
  std::size_t row_size = 0;
  for (const ColumnBytes& field : columns) row_size += field.width;
  if (rows > kMaxRows || rows * row_size > kMaxTableBytes) {
    throw Error(
        fmt::format("the table '{}' has {} rows of {} bytes, past the limit of {} rows or {} GiB",
                    name, rows, row_size, kMaxRows, kMaxTableBytes >> 30),
        {}, "capture less, with include=, exclude= or level=");
  }

  const Handle type(H5Tcreate(H5T_COMPOUND, row_size));
  std::vector<char> bytes(rows * row_size);
  std::size_t offset = 0;
  for (const ColumnBytes& field : columns) {
    const Handle member(H5Tcopy(field.is_text ? H5T_C_S1 : H5T_STD_I64LE));
    if (field.is_text) {
      check(H5Tset_size(member, field.width));
      check(H5Tset_strpad(member, H5T_STR_NULLPAD));
      check(H5Tset_cset(member, H5T_CSET_UTF8));
    }
    check(H5Tinsert(type, field.name, offset, member));
    for (std::size_t row = 0; row < rows; ++row)
      std::ranges::copy(field.cells[row], &bytes[(row * row_size) + offset]);
    offset += field.width;
  }

  const Handle space(H5Screate_simple(1, &rows, nullptr));
  Handle dataset(H5Dcreate2(file, name, type, space, H5P_DEFAULT, H5P_DEFAULT, H5P_DEFAULT));
  if (rows > 0) check(H5Dwrite(dataset, type, H5S_ALL, H5S_ALL, H5P_DEFAULT, bytes.data()));
  write_attribute(dataset, "xxh3", checksum(std::as_bytes(std::span(bytes))));
  dataset.close();
}

void write_header(hid_t file, const Header& header) {
  auto facts = header.facts;
  facts["run_id"] = header.run_id;
  write_table(file, "facts",
              {column("key", facts, [](const auto& fact) { return fact.first; }),
               column("value", facts, [](const auto& fact) { return fact.second; })});
  write_table(file, "axes",
              {column("axis", header.axes, &Coordinate::axis),
               column("index", header.axes, &Coordinate::index),
               column("size", header.axes, &Coordinate::size)});
  write_attribute(file, "ttrace_format", kTraceFormat);
  write_attribute(file, "step", static_cast<std::uint64_t>(header.step));
  write_attribute(file, "rank", static_cast<std::uint64_t>(header.rank));
  write_attribute(file, "world_size", static_cast<std::uint64_t>(header.world_size));
}

void write_calls(hid_t file, std::span<const Call> calls) {
  write_table(file, "calls",
              {column("module", calls, &Call::module), column("type", calls, &Call::type),
               column("call", calls, &Call::index), column("microbatch", calls, &Call::microbatch),
               column("chunk", calls, &Call::chunk), column("parent", calls, &Call::parent),
               column("recomputed", calls, &Call::recomputed),
               column("entered", calls, &Call::entered), column("left", calls, &Call::left)});
}

std::string text_of(std::optional<double> number) {
  return number ? fmt::format("{}", *number) : "";
}

/// Empty for float64, so that the column takes no room in an ordinary run.
auto twin_field(DType TwinDTypes::* field) {
  return [field](const Record& record) {
    return record.twin.*field == DType::f64 ? "" : to_string(record.twin.*field);
  };
}

void write_index(hid_t file, std::span<const Record> records) {
  write_table(file, "index",
              {column("module", records, [](const Record& r) { return r.id.module; }),
               column("role", records, [](const Record& r) { return to_string(r.id.role); }),
               column("path", records, [](const Record& r) { return r.id.path; }),
               column("call_row", records, &Record::call_row),
               column("dtype", records, [](const Record& r) { return to_string(r.dtype); }),
               column("shape", records, [](const Record& r) { return to_string(r.shape); }),
               column("layout", records, [](const Record& r) { return to_string(r.layout); }),
               column("begin", records, [](const Record& r) { return r.stored().begin; }),
               column("end", records, [](const Record& r) { return r.stored().end; }),
               column("missing", records, &Record::missing),
               column("scale", records, [](const Record& r) { return text_of(r.scale); }),
               column("replaced", records, [](const Record& r) { return text_of(r.replaced); }),
               column("real_dtype", records, twin_field(&TwinDTypes::real)),
               column("digits", records, twin_field(&TwinDTypes::digits)),
               column("lineage", records, twin_field(&TwinDTypes::lineage)),
               column("precision", records, twin_field(&TwinDTypes::precision)),
               column("sketch", records, [](const Record& r) { return to_string(r.sketch); }),
               column("dataset", records, &Record::dataset),
               column("offset", records, &Record::offset),
               column("xxh3", records, &Record::checksum)});
}

}  // namespace

void write_step_tables(hid_t file, const Header& header, std::span<const Call> calls,
                       std::span<const Record> records) {
  check_header(header);
  check_calls(calls);
  for (const Record& record : records) check_record(record, calls);
  write_header(file, header);
  write_calls(file, calls);
  write_index(file, records);
}

}  // namespace ttrace
