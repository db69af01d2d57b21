#pragma once

#include <filesystem>
#include <limits>
#include <span>

#include "ttrace/checksum.h"
#include "ttrace/mapping.h"
#include "ttrace/record_view.h"

namespace ttrace {

/// All of a step but the tensors' values. The calls and the records refer into a `RecordPool`.
struct StepTables {
  Header header;
  const std::vector<Call>* calls = nullptr;
  std::uint64_t digest = 0;
  std::vector<RecordView> records;
};

/// One rank's step, mapped into memory. Opening checks the tables, `verify` the values.
/// Copies are cheap and share everything. Thread-safe once open.
class TraceFile {
 public:
  /// The hash of a block that has not been hashed yet.
  static constexpr std::int64_t kUnhashed = std::numeric_limits<std::int64_t>::min();

  explicit TraceFile(std::filesystem::path path,
                     std::shared_ptr<RecordPool> pool = std::make_shared<RecordPool>());
  /// The tables of a step whose values are in no file, but held by a rank of a running job.
  TraceFile(Header header, std::vector<Call> calls, std::span<const Record> records,
            std::shared_ptr<RecordPool> pool);

  [[nodiscard]] const std::filesystem::path& path() const { return state_->path; }
  [[nodiscard]] const Header& header() const { return state_->header; }
  [[nodiscard]] const std::vector<Call>& calls() const { return *state_->calls; }
  [[nodiscard]] const std::vector<RecordView>& records() const { return state_->records; }
  /// Changes whenever any table or value does.
  [[nodiscard]] std::uint64_t digest() const { return state_->digest; }
  [[nodiscard]] bool has_values() const { return state_->mapping.has_value(); }

  /// The record's stored values, unchecked. They live as long as this file or a copy of it.
  [[nodiscard]] Values values(const RecordView& record) const {
    return {state_->mapping.value().data() + record.offset, record.dtype};
  }

  /// Hashes the blocks of a record's values that begin in a range of their bytes, unless that has
  /// been done. Call it while the bytes are in the cache, to save `verify` reading them again.
  void hash_blocks(const RecordView& record, Slice bytes) const;
  /// One for each block. Ranks merge what they have hashed with `all_reduce_max`.
  [[nodiscard]] std::span<std::int64_t> block_hashes() const { return state_->hashes; }
  /// Throws `Error` if any tensor fails its checksum. No other thread may be hashing.
  void verify() const;

 private:
  struct State : StepTables {
    std::filesystem::path path;
    std::shared_ptr<RecordPool> pool;
    std::optional<Mapping> mapping;
    std::vector<std::int64_t> hashes;
  };

  std::shared_ptr<State> state_;
};

/// How many blocks a record's values are hashed in.
[[nodiscard]] inline std::int64_t block_count(const RecordView& record) {
  return (record.bytes() + kChecksumBlock - 1) / kChecksumBlock;
}

}  // namespace ttrace
