#include "step_tables.h"

#include <fmt/format.h>

#include "hdf5_handle.h"
#include "table.h"
#include "ttrace/limits.h"
#include "ttrace/store.h"

namespace ttrace {
namespace {

void write_header(hid_t file, const Header& header) {
  auto facts = header.facts;
  facts["run_id"] = header.run_id;
  hdf5::TableWriter(facts.size())
      .column("key", facts, [](const auto& fact) { return fact.first; })
      .column("value", facts, [](const auto& fact) { return fact.second; })
      .write(file, "facts");
  hdf5::TableWriter(header.axes.size())
      .column("axis", header.axes, [](const Coordinate& at) { return at.axis; })
      .column("index", header.axes, [](const Coordinate& at) { return at.index; })
      .column("size", header.axes, [](const Coordinate& at) { return at.size; })
      .write(file, "axes");
  hdf5::write_attribute(file, "ttrace_format", kTraceFormat);
  hdf5::write_attribute(file, "step", static_cast<std::uint64_t>(header.step));
  hdf5::write_attribute(file, "rank", static_cast<std::uint64_t>(header.rank));
  hdf5::write_attribute(file, "world_size", static_cast<std::uint64_t>(header.world_size));
}

void write_calls(hid_t file, std::span<const Call> calls) {
  hdf5::TableWriter(calls.size())
      .column("module", calls, [](const Call& c) { return c.module; })
      .column("type", calls, [](const Call& c) { return c.type; })
      .column("call", calls, [](const Call& c) { return c.index; })
      .column("microbatch", calls, [](const Call& c) { return c.microbatch; })
      .column("chunk", calls, [](const Call& c) { return c.chunk; })
      .column("parent", calls, [](const Call& c) { return c.parent; })
      .column("recomputed", calls, [](const Call& c) { return c.recomputed; })
      .column("entered", calls, [](const Call& c) { return c.entered; })
      .column("left", calls, [](const Call& c) { return c.left; })
      .write(file, "calls");
}

std::string text_of(std::optional<double> number) {
  return number ? fmt::format("{}", *number) : "";
}

void write_index(hid_t file, std::span<const Record> records) {
  hdf5::TableWriter(records.size())
      .column("module", records, [](const Record& r) { return r.id.module; })
      .column("role", records, [](const Record& r) { return to_string(r.id.role); })
      .column("path", records, [](const Record& r) { return r.id.path; })
      .column("call_row", records, [](const Record& r) { return r.call_row; })
      .column("dtype", records, [](const Record& r) { return to_string(r.dtype); })
      .column("shape", records, [](const Record& r) { return to_string(r.shape); })
      .column("layout", records, [](const Record& r) { return to_string(r.layout); })
      .column("begin", records, [](const Record& r) { return r.stored().begin; })
      .column("end", records, [](const Record& r) { return r.stored().end; })
      .column("missing", records, [](const Record& r) { return r.missing; })
      .column("scale", records, [](const Record& r) { return text_of(r.scale); })
      .column("replaced", records, [](const Record& r) { return text_of(r.replaced); })
      .column("dataset", records, [](const Record& r) { return r.dataset; })
      .column("offset", records, [](const Record& r) { return r.offset; })
      .column("xxh3", records, [](const Record& r) { return r.checksum; })
      .write(file, "index");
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
