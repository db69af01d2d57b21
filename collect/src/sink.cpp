#include "ttrace/sink.h"

#include <algorithm>

namespace ttrace {

std::uint64_t Sink::copy_piece(const ByteSource& source, std::int64_t offset,
                               std::span<std::byte> out) {
  if (source.in_place != nullptr) {
    std::copy_n(source.in_place + offset, out.size(), out.data());
  } else if (!out.empty()) {
    source.read(offset, out);
  }
  return values_checksum(out, offset);
}

std::uint64_t Sink::hash(const ByteSource& source, std::int64_t begin, std::int64_t end) {
  if (source.in_place != nullptr)
    return values_checksum({source.in_place + begin, source.in_place + end}, begin);
  std::uint64_t sum = 0;
  do {
    const auto size = static_cast<std::size_t>(std::min(end - begin, kPieceBytes));
    scratch_.resize(std::max(scratch_.size(), size));
    sum += copy_piece(source, begin, std::span(scratch_).first(size));
    begin += kPieceBytes;
  } while (begin < end);
  return sum;
}

void Sink::add(Record record, const ByteSource& source) {
  const std::scoped_lock lock(adding_);
  if (committed_ || failed()) return;
  if (!record.missing.empty()) return index(std::move(record));

  // Most new tensors differ in their first block, and so are read only once.
  const std::int64_t bytes = record.bytes();
  const bool one_block = bytes <= kChecksumBlock;
  record.checksum = hash(source, 0, std::min(bytes, kChecksumBlock));
  if (one_block || !first_blocks_.insert(values_key(record)).second) {
    if (!one_block) record.checksum += hash(source, kChecksumBlock, bytes);
    if (stored_.contains(values_key(record))) return index(std::move(record));
  }
  const bool in_scratch = one_block && source.in_place == nullptr;
  record.checksum = in_scratch ? store(record, {scratch_.data()}) : store(record, source);
  stored_.insert(values_key(record));
  index(std::move(record));
}

std::optional<HeldStep> Sink::commit(Header header, std::vector<Call> calls) {
  const std::scoped_lock lock(adding_);
  committed_ = true;
  return finish(std::move(header), std::move(calls));
}

}  // namespace ttrace
