#include "measure/scan.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstring>
#include <numeric>
#include <set>

#include "measure/moments.h"
#include "ttrace/row_difference.h"

namespace ttrace {
namespace {

constexpr std::int64_t kScanElements = 1 << 18;
constexpr std::int64_t kHashedAtOnce = 16 * kChecksumBlock;

/// What a scan reads of a sketch.
enum class SketchPart : std::uint8_t { samples, rows };

/// Whether `holds` is true of each range of the shards. Neighbouring ranges share an element.
bool holds_throughout(Executor& executor, std::span<const Shard> shards, SketchPart part,
                      const std::function<bool(Values, std::int64_t)>& holds) {
  const auto reads_rows = [part](const RecordView& record) {
    return record.sketch && part == SketchPart::rows;
  };
  std::vector<std::pair<const Shard*, Slice>> tasks;
  std::set<std::pair<std::uint64_t, DType>> seen;
  std::int64_t elements = 0;
  for (const Shard& shard : shards) {
    const RecordView& record = *shard.record;
    if (record.bytes() == 0 || !seen.emplace(record.checksum, record.dtype).second) continue;
    const auto count =
        reads_rows(record) ? record.sketch_extent().row_numbers() : record.kept_elements();
    elements += count;
    for (std::int64_t at = 0; at < count; at += kScanElements)
      tasks.emplace_back(&shard, Slice{at, std::min(at + kScanElements + 1, count)});
  }
  executor.next_pass();
  std::atomic<bool> broken = false;
  executor.run(tasks.size(), elements, [&](std::size_t i) {
    const auto& [shard, range] = tasks[i];
    const bool stored = shard->file->has_values();
    const auto able = stored ? std::span<const int>() : executor.held()->holders(*shard->record);
    if (broken || !executor.takes(i, tasks.size(), able)) return;
    Values values = shard->local_values();
    if (reads_rows(*shard->record)) {
      const SketchExtent extent = shard->record->sketch_extent();
      values = {values.data + extent.numbers_offset(), extent.number_dtype};
    }
    values = values.at(range.begin);
    // Most tensors fail a test within their first few values.
    const auto first = std::min<std::int64_t>(range.size(), 64);
    const bool begins_well = holds(values, first);
    announce_read((begins_well ? range.size() : first) *
                  static_cast<std::int64_t>(size_of(values.dtype)));
    if (!begins_well || !holds(values, range.size())) broken = true;
  });
  std::int64_t anywhere = broken ? 1 : 0;
  executor.communicator().all_reduce_max({&anywhere, 1});
  return anywhere == 0;
}

void hash_the_rest(const TraceFile& file, Executor& executor) {
  const auto hashes = file.block_hashes();
  std::vector<std::pair<const RecordView*, Slice>> tasks;
  std::int64_t next_block = 0;
  std::int64_t bytes = 0;
  for (const RecordView& record : file.records()) {
    if (record.first_block < next_block) continue;  // It shares the values of an earlier one.
    next_block = record.first_block + block_count(record);
    for (auto block = record.first_block; block < next_block; ++block) {
      if (hashes[static_cast<std::size_t>(block)] != TraceFile::kUnhashed) continue;
      const auto begin = (block - record.first_block) * kChecksumBlock;
      const auto end = std::min(begin + kChecksumBlock, record.bytes());
      bytes += end - begin;
      if (!tasks.empty() && tasks.back().first == &record && tasks.back().second.end == begin &&
          tasks.back().second.size() < kHashedAtOnce) {
        tasks.back().second.end = end;
      } else {
        tasks.emplace_back(&record, Slice{begin, end});
      }
    }
  }
  if (tasks.empty()) return;
  executor.next_pass();
  executor.run(tasks.size(), bytes / 2, [&](std::size_t i) {
    if (!executor.takes(i, tasks.size(), {})) return;
    announce_read(tasks[i].second.size());
    file.hash_blocks(*tasks[i].first, tasks[i].second);
  });
  executor.communicator().all_reduce_max(hashes);
}

}  // namespace

bool is_constant(Executor& executor, const Tensor& tensor) {
  for (const Shard& shard : tensor.shards) {
    if (!shard.record->sketch) continue;
    const Sketch sketch = shard.sketch();
    const double squares = std::reduce(sketch.squares.begin(), sketch.squares.end());
    const auto count = static_cast<double>(shard.record->range.size());
    if (!(count * squares <= (1 + kConstantSketch) * sketch.sum * sketch.sum)) return false;
  }
  return holds_throughout(
      executor, tensor.shards, SketchPart::samples, [](Values values, std::int64_t count) {
        const auto rest = static_cast<std::size_t>(count - 1) * size_of(values.dtype);
        return std::memcmp(values.data, values.at(1).data, rest) == 0;
      });
}

bool is_finite(Executor& executor, const Tensor& tensor) {
  return holds_throughout(executor, tensor.shards, SketchPart::rows, all_finite);
}

bool is_all_nan(Executor& executor, const Tensor& tensor) {
  return holds_throughout(
      executor, tensor.shards, SketchPart::rows, [](Values values, std::int64_t count) {
        std::vector<double> wide(static_cast<std::size_t>(count));
        widen(values, wide);
        return std::ranges::all_of(wide, [](double value) { return std::isnan(value); });
      });
}

bool is_zero(Executor& executor, std::span<const Shard> shards) {
  return holds_throughout(
      executor, shards, SketchPart::rows, [](Values values, std::int64_t count) {
        return difference(values, values, count).rr == 0 && all_finite(values, count);
      });
}

std::optional<DType> narrower_dtype(Executor& executor, const Tensor& tensor) {
  if (size_of(tensor.real_dtype()) < 4 || !is_floating(tensor.dtype())) return std::nullopt;
  // A twin has all its digits, but knows those of an ordinary run.
  if (const DType digits = tensor.coarsest(&TwinDTypes::digits); size_of(digits) < 4) return digits;
  if (tensor.is_sketched() && is_activation(tensor.id.role)) return std::nullopt;  // No samples.
  for (const DType dtype : {DType::bf16, DType::f16}) {
    const auto fits = [&](Values values, std::int64_t count) {
      return is_representable(values, count, dtype);
    };
    if (holds_throughout(executor, tensor.shards, SketchPart::samples, fits)) return dtype;
  }
  return std::nullopt;
}

void verify_values(Executor& executor, std::span<const TraceFile> files) {
  for (const TraceFile& file : files) {
    const auto hashes = file.block_hashes();
    if (hashes.empty()) continue;
    const std::vector own(hashes.begin(), hashes.end());
    executor.communicator().all_reduce_max(hashes);
    hash_the_rest(file, executor);
    // Another process's sound copy of a block does not vouch for the one that this process read.
    for (std::size_t i = 0; i < own.size(); ++i) {
      if (own[i] != TraceFile::kUnhashed) hashes[i] = own[i];
    }
  }
  agree(executor.communicator(), [&] {
    for (const TraceFile& file : files) file.verify();
  });
}

}  // namespace ttrace
