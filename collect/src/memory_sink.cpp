#include "ttrace/memory_sink.h"

#include <algorithm>

#include "ttrace/error.h"
#include "ttrace/host_memory.h"

namespace ttrace {
namespace {

std::string megabytes(std::int64_t bytes) { return std::to_string(bytes / 1'000'000) + " MB"; }

}  // namespace

std::uint64_t MemorySink::store(const Record& record, const ByteSource& source) {
  const std::int64_t bytes = record.bytes();
  bytes_ += bytes;
  try {
    if (bytes_ > max_bytes_) {
      failure_ = "it may take " + megabytes(max_bytes_);
    } else {
      latest_ = allocate_host(bytes);
    }
  } catch (const std::bad_alloc&) {
    failure_ = "the system refused that much";
  }
  if (failed()) {
    step_ = {};
    values_.clear();
    return 0;
  }
  std::uint64_t sum = 0;
  for (std::int64_t offset = 0; offset == 0 || offset < bytes; offset += kPieceBytes) {
    const std::int64_t end = std::min(bytes, offset + kPieceBytes);
    sum += copy_piece(source, offset, {latest_.get() + offset, latest_.get() + end});
  }
  return sum;
}

void MemorySink::index(Record record) {
  std::shared_ptr<const std::byte> values;
  if (record.missing.empty())
    values = values_.try_emplace(values_key(record), std::move(latest_)).first->second;
  step_.values.push_back(std::move(values));
  step_.records.push_back(std::move(record));
}

std::optional<HeldStep> MemorySink::finish(Header header, std::vector<Call> calls) {
  if (failed()) {
    throw Error("step " + std::to_string(header.step) + " does not fit into host memory",
                {"rank " + std::to_string(header.rank) + " needs at least " + megabytes(bytes_) +
                 ", and " + failure_},
                "capture less with level=\"layers\", include= or exclude=, or trace to a folder");
  }
  step_.header = std::move(header);
  step_.calls = std::move(calls);
  return std::move(step_);
}

}  // namespace ttrace
