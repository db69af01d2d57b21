#include "ttrace/trace_file.h"

#include <fmt/format.h>

#include <array>
#include <atomic>
#include <charconv>

#include "hdf5_handle.h"
#include "table.h"
#include "ttrace/error.h"
#include "ttrace/store.h"

namespace ttrace {
namespace {

namespace fs = std::filesystem;
using hdf5::Failure;
using hdf5::Table;

Error damaged(const fs::path& path, std::string evidence) {
  return {fmt::format("{} is truncated, damaged or not a ttrace file", path.string()),
          {std::move(evidence)},
          "copy the trace again, or record it anew"};
}

Shape parse_shape(const std::string& text) {
  Shape shape;
  std::int64_t count = 1;
  const char* end = text.data() + text.size();
  for (const char* at = text.data(); at != end;) {
    std::int64_t extent = 0;
    const auto parsed = std::from_chars(at, end, extent);
    if (parsed.ec != std::errc{}) {
      ++at;
      continue;
    }
    if (extent < 0 || __builtin_mul_overflow(count, std::max<std::int64_t>(extent, 1), &count))
      break;
    shape.push_back(extent);
    at = parsed.ptr;
  }
  if (to_string(shape) != text) throw Failure(fmt::format("'{}' is no shape", text));
  return shape;
}

/// A column that no row uses may be absent.
std::optional<double> read_number(const Table& table, std::size_t row, std::string_view column) {
  const std::string text = table.has(column) ? table.text(row, column) : "";
  if (text.empty()) return std::nullopt;
  double number = 0;
  const char* end = text.data() + text.size();
  if (std::from_chars(text.data(), end, number).ptr != end)
    throw Failure(fmt::format("'{}' is no number", text));
  return number;
}

int read_count(hid_t file, const char* name) {
  const auto value = hdf5::read_attribute(file, name);
  if (value > INT32_MAX) throw Failure(fmt::format("its {} is {}", name, value));
  return static_cast<int>(value);
}

Header read_header(hid_t file, const Table& facts, const Table& axes) {
  Header header{.step = read_count(file, "step"),
                .rank = read_count(file, "rank"),
                .world_size = read_count(file, "world_size")};
  if (header.rank >= header.world_size) throw Failure("its rank lies outside its world");
  for (std::size_t row = 0; row < facts.rows(); ++row) {
    header.facts[facts.text(row, "key")] = facts.text(row, "value");
  }
  header.run_id = header.fact("run_id");
  header.facts.erase("run_id");
  for (std::size_t row = 0; row < axes.rows(); ++row) {
    const int size = axes.small(row, "size", 1);
    header.axes.push_back({axes.text(row, "axis"), axes.small(row, "index", 0, size - 1), size});
  }
  return header;
}

Call read_call(const Table& table, std::size_t row) {
  return {.module = table.text(row, "module"),
          .type = table.text(row, "type"),
          .index = table.small(row, "call", 0),
          .microbatch = table.small(row, "microbatch", 0),
          .chunk = table.small(row, "chunk", 0),
          .parent = table.small(row, "parent", -1, static_cast<std::int64_t>(row) - 1),
          .recomputed = table.small(row, "recomputed", 0, 1) == 1,
          .entered = table.number(row, "entered"),
          .left = table.number(row, "left")};
}

Record read_record(const Table& table, std::size_t row, int step, const std::vector<Call>& calls,
                   std::int64_t file_size) {
  const auto role = parse_role(table.text(row, "role"));
  const auto dtype = parse_dtype(table.text(row, "dtype"));
  if (!role || !dtype) throw Failure(fmt::format("tensor {} has an unknown role or dtype", row));
  const bool of_call = is_activation(*role);
  Record record{.id = {step, table.text(row, "module"), 0, *role, table.text(row, "path")},
                .call_row = table.small(row, "call_row", of_call ? 0 : -1,
                                        of_call ? std::ssize(calls) - 1 : -1),
                .dtype = *dtype,
                .shape = parse_shape(table.text(row, "shape")),
                .layout = parse_layout(table.text(row, "layout")),
                .missing = table.text(row, "missing"),
                .scale = read_number(table, row, "scale"),
                .replaced = read_number(table, row, "replaced"),
                .dataset = table.number(row, "dataset"),
                .offset = table.number(row, "offset"),
                .checksum = static_cast<std::uint64_t>(table.number(row, "xxh3"))};
  if (of_call) {
    const Call& call = calls[static_cast<std::size_t>(record.call_row)];
    record.id.call = call.index;
    record.id.recomputed = call.recomputed;
  }
  const Slice stored{table.number(row, "begin"), table.number(row, "end")};
  if (stored != record.stored()) record.flat = stored;
  const auto size = static_cast<std::int64_t>(size_of(record.dtype));
  const bool inside =
      0 <= stored.begin && stored.begin <= stored.end &&
      stored.end <= element_count(record.shape) && 0 <= record.offset &&
      record.offset <= file_size && record.offset % size == 0 &&
      (!record.missing.empty() || stored.size() <= (file_size - record.offset) / size);
  if (!inside) throw Failure(fmt::format("{} lies outside the file", to_string(record.id)));
  return record;
}

/// Records with the same values share their blocks. Returns how many blocks there are.
std::int64_t number_blocks(std::vector<Entry>& records, std::int64_t file_size) {
  std::map<std::pair<std::int64_t, std::int64_t>, std::int64_t> known;
  std::int64_t blocks = 0;
  std::int64_t bytes = 0;
  for (Entry& record : records) {
    const auto [entry, added] = known.try_emplace({record.offset, record.bytes()}, blocks);
    record.first_block = entry->second;
    if (!added) continue;
    blocks += block_count(record);
    bytes += record.bytes();
    if (bytes > file_size) throw Failure("its tensors overlap");
  }
  return blocks;
}

}  // namespace

TraceFile::TraceFile(Header header, std::vector<Call> calls, std::span<const Record> records,
                     std::shared_ptr<EntryPool> pool)
    : state_(std::make_shared<State>()) {
  state_->pool = std::move(pool);
  state_->header = std::move(header);
  state_->calls = &state_->pool->add(std::move(calls));
  state_->records.reserve(records.size());
  for (const Record& record : records) state_->records.push_back(state_->pool->add(record));
}

TraceFile::TraceFile(fs::path path, std::shared_ptr<EntryPool> pool)
    : state_(std::make_shared<State>()) {
  State& state = *state_;
  state.path = std::move(path);
  state.pool = std::move(pool);
  std::uint64_t format = 0;
  try {
    const auto lock = hdf5::lock();
    const auto size = fs::file_size(state.path);
    const hdf5::Handle file(H5Fopen(state.path.c_str(), H5F_ACC_RDONLY, hdf5::file_access()));
    format = hdf5::read_attribute(file, "ttrace_format");
    if (format == kTraceFormat) {
      const Table facts(file, "facts", size);
      const Table axes(file, "axes", size);
      const Table calls(file, "calls", size);
      const Table index(file, "index", size);
      state.header = read_header(file, facts, axes);
      std::vector<Call> made;
      made.reserve(calls.rows());
      for (std::size_t row = 0; row < calls.rows(); ++row) made.push_back(read_call(calls, row));
      state.calls = &state.pool->add(std::move(made));
      const auto end = static_cast<std::int64_t>(size);
      state.records.reserve(index.rows());
      for (std::size_t row = 0; row < index.rows(); ++row) {
        state.records.push_back(
            state.pool->add(read_record(index, row, state.header.step, *state.calls, end)));
      }
      state.hashes.assign(static_cast<std::size_t>(number_blocks(state.records, end)), kUnhashed);
      const std::array digests = {facts.digest(), axes.digest(), calls.digest(), index.digest()};
      state.digest = checksum(std::as_bytes(std::span(digests)));
      state.mapping.emplace(state.path, size);
      return;
    }
  } catch (const Error& error) {
    throw damaged(state.path, error.problem().summary);
  } catch (const std::runtime_error& failure) {
    throw damaged(state.path, failure.what());
  }
  throw Error(fmt::format("{} is from another version of ttrace", state.path.string()),
              {fmt::format("it has format {}, and this version reads {}", format, kTraceFormat)},
              "upgrade ttrace");
}

void TraceFile::hash_blocks(const Entry& record, Slice bytes) const {
  for (auto block = (bytes.begin + kChecksumBlock - 1) / kChecksumBlock;
       block * kChecksumBlock < bytes.end; ++block) {
    const std::atomic_ref hash(state_->hashes[static_cast<std::size_t>(record.first_block + block)]);
    if (hash.load(std::memory_order_relaxed) != kUnhashed) continue;
    const auto begin = block * kChecksumBlock;
    const auto size = static_cast<std::size_t>(std::min(kChecksumBlock, record.bytes() - begin));
    hash.store(static_cast<std::int64_t>(block_checksum({values(record).data + begin, size}, block)),
               std::memory_order_relaxed);
  }
}

void TraceFile::verify() const {
  for (const Entry& record : records()) {
    if (!record.missing.empty() || !has_values()) continue;
    std::uint64_t sum = record.bytes() == 0 ? values_checksum({}) : 0;
    for (std::int64_t block = 0; block < block_count(record); ++block) {
      const auto& hash = state_->hashes[static_cast<std::size_t>(record.first_block + block)];
      if (hash == kUnhashed) {
        const auto begin = block * kChecksumBlock;
        expect_reading(std::min(kChecksumBlock, record.bytes() - begin));
        hash_blocks(record, {begin, begin + 1});
      }
      sum += static_cast<std::uint64_t>(hash);
    }
    if (sum != record.checksum)
      throw damaged(path(), fmt::format("{} fails its checksum", to_string(record.id)));
  }
}

}  // namespace ttrace
