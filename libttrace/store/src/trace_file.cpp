#include "ttrace/trace_file.h"

#include <fmt/format.h>

#include <atomic>
#include <system_error>
#include <unordered_map>

#include "reader/step_reader.h"

namespace ttrace {
namespace {

namespace fs = std::filesystem;

/// Records with the same values share their blocks. Returns how many blocks there are.
std::int64_t number_blocks(std::vector<RecordView>& records, const InputFile& file) {
  std::unordered_map<std::int64_t, const RecordView*> firsts;  // By offset.
  firsts.reserve(records.size());
  std::int64_t blocks = 0;
  std::int64_t bytes = 0;
  for (RecordView& record : records) {
    if (record.bytes() == 0) continue;
    const RecordView* first = firsts.try_emplace(record.offset, &record).first->second;
    if (first == &record) {
      record.first_block = blocks;
      blocks += block_count(record);
      bytes += record.bytes();
    }
    if (bytes > file.size() || first->bytes() != record.bytes())
      throw damaged_file(file.path(), "its tensors overlap");
    record.first_block = first->first_block;
  }
  return blocks;
}

}  // namespace

TraceFile::TraceFile(Header header, std::vector<Call> calls, std::span<const Record> records,
                     std::shared_ptr<RecordPool> pool)
    : state_(std::make_shared<State>()) {
  state_->pool = std::move(pool);
  state_->header = std::move(header);
  state_->calls = &state_->pool->add(std::move(calls));
  state_->records.reserve(records.size());
  for (const Record& record : records) state_->records.push_back(state_->pool->add(record));
}

TraceFile::TraceFile(fs::path path, std::shared_ptr<RecordPool> pool)
    : state_(std::make_shared<State>()) {
  State& state = *state_;
  state.path = std::move(path);
  state.pool = std::move(pool);
  const InputFile file(state.path, InputFile::Origin::trace);
  static_cast<StepTables&>(state) = read_step(file, *state.pool);
  state.hashes.assign(static_cast<std::size_t>(number_blocks(state.records, file)), kUnhashed);
  try {
    state.mapping.emplace(state.path, static_cast<std::size_t>(file.size()));
  } catch (const std::system_error& failure) {
    throw Error(fmt::format("cannot read {}", state.path.string()), {failure.what()},
                "each rank's file is mapped into memory: raise `ulimit -v`, or vm.max_map_count to "
                "three times the ranks");
  }
}

void TraceFile::hash_blocks(const RecordView& record, Slice bytes) const {
  for (auto block = (bytes.begin + kChecksumBlock - 1) / kChecksumBlock;
       block * kChecksumBlock < bytes.end; ++block) {
    const std::atomic_ref hash(
        state_->hashes[static_cast<std::size_t>(record.first_block + block)]);
    if (hash.load(std::memory_order_relaxed) != kUnhashed) continue;
    const auto begin = block * kChecksumBlock;
    const auto size = static_cast<std::size_t>(std::min(kChecksumBlock, record.bytes() - begin));
    hash.store(
        static_cast<std::int64_t>(values_checksum({values(record).data + begin, size}, begin)),
        std::memory_order_relaxed);
  }
}

void TraceFile::verify() const {
  for (const RecordView& record : records()) {
    if (!record.missing.empty() || !has_values()) continue;
    std::uint64_t sum = record.bytes() == 0 ? values_checksum({}) : 0;
    for (std::int64_t block = 0; block < block_count(record); ++block) {
      const auto& hash = state_->hashes[static_cast<std::size_t>(record.first_block + block)];
      if (hash == kUnhashed) {
        const auto begin = block * kChecksumBlock;
        announce_read(std::min(kChecksumBlock, record.bytes() - begin));
        hash_blocks(record, {begin, begin + 1});
      }
      sum += static_cast<std::uint64_t>(hash);
    }
    if (sum != record.checksum)
      throw damaged_file(path(), fmt::format("{} fails its checksum", to_string(record.id)));
  }
}

}  // namespace ttrace
