#include "ttrace/background_writer.h"

#include <algorithm>

#include "ttrace/host_memory.h"

namespace ttrace {
namespace {

/// Waking the thread costs more than queueing a small tensor, so those go in batches.
constexpr std::size_t kBatchItems = 128;
constexpr std::int64_t kRingAlignment = 64;

std::int64_t round_up(std::int64_t value, std::int64_t unit) {
  return (value + unit - 1) / unit * unit;
}

}  // namespace

BackgroundWriter::BackgroundWriter(const std::filesystem::path& path, std::int64_t max_queued_bytes)
    : file_(std::in_place, path),
      capacity_(std::max<std::int64_t>(max_queued_bytes / kPieceBytes, 1) * kPieceBytes),
      ring_(allocate_host(capacity_)),
      thread_([this] { drain(); }) {}

BackgroundWriter::~BackgroundWriter() {
  dropping_ = true;
  stop();
}

std::uint64_t BackgroundWriter::store(const Record& record, const ByteSource& source) {
  const std::int64_t bytes = record.bytes();
  std::uint64_t sum = 0;
  for (std::int64_t offset = 0; (offset == 0 || offset < bytes) && !dropping_;
       offset += kPieceBytes) {
    const std::int64_t size = std::min(bytes - offset, kPieceBytes);
    const std::int64_t position = wait_for_room(size);
    const std::span piece(ring_.get() + (position % capacity_), static_cast<std::size_t>(size));
    sum += copy_piece(source, offset, piece);
    push({record, piece, offset, position + size});
  }
  return sum;
}

void BackgroundWriter::index(Record record) { push({std::move(record)}); }

std::int64_t BackgroundWriter::wait_for_room(std::int64_t bytes) {
  std::unique_lock lock(mutex_);
  while (true) {
    // An empty ring starts over, so that a writer that keeps up touches few pages.
    if (written_ == queued_) written_ = queued_ = round_up(queued_, capacity_);
    std::int64_t position = round_up(queued_, kRingAlignment);
    if ((position % capacity_) + bytes > capacity_) position = round_up(position, capacity_);
    if (position + bytes - written_ <= capacity_) return position;
    urgent_ = true;
    has_work_.notify_one();
    has_room_.wait(lock);
  }
}

void BackgroundWriter::push(Item item) {
  std::unique_lock lock(mutex_);
  queued_ = std::max(queued_, item.ring_end);
  queue_.push_back(std::move(item));
  if (queue_.size() < kBatchItems && queued_ - written_ < kPieceBytes) return;
  urgent_ = true;
  lock.unlock();
  has_work_.notify_one();
}

std::optional<HeldStep> BackgroundWriter::finish(Header header, std::vector<Call> calls) {
  stop();
  if (failure_) std::rethrow_exception(failure_);
  file_->commit(header, calls);
  return std::nullopt;
}

void BackgroundWriter::stop() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  has_work_.notify_one();
  if (thread_.joinable()) thread_.join();
}

void BackgroundWriter::write(Item& item) {
  try {
    if (item.piece) return file_->write_piece(item.record, item.offset, *item.piece);
    file_->add_to_index(std::move(item.record));
  } catch (...) {
    failure_ = std::current_exception();
    dropping_ = true;
    file_.reset();  // The job may need the disk's space before its step ends.
  }
}

void BackgroundWriter::drain() {
  std::vector<Item> batch;
  for (bool last = false; !last; batch.clear()) {
    {
      std::unique_lock lock(mutex_);
      const auto woken = [&] { return stopping_ || urgent_; };
      for (bool more = true; more && !woken();) {
        lock.unlock();
        more = !dropping_ && file_->prepare();
        lock.lock();
      }
      has_work_.wait(lock, woken);
      urgent_ = false;
      last = stopping_;
      batch.swap(queue_);
    }
    for (Item& item : batch) {
      if (!dropping_) write(item);
      if (!item.piece) continue;
      const std::scoped_lock lock(mutex_);
      written_ = std::max(written_, item.ring_end);
      has_room_.notify_one();
    }
  }
}

}  // namespace ttrace
