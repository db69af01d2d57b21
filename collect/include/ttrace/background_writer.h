#pragma once

#include <atomic>
#include <condition_variable>
#include <exception>
#include <thread>

#include "ttrace/sink.h"

namespace ttrace {

/// Writes one file on a thread of its own. However large a tensor is, the values that wait for the
/// disk take at most `max_queued_bytes`, or one piece: beyond that, `add` blocks.
class BackgroundWriter final : public Sink {
 public:
  BackgroundWriter(const std::filesystem::path& path, std::int64_t max_queued_bytes);
  /// Drops what is still queued.
  ~BackgroundWriter() override;

 private:
  /// A piece of the record's values to write or, if there is no piece, its row of the index.
  struct Item {
    Record record;
    std::optional<std::span<const std::byte>> piece;
    std::int64_t offset = 0;
    std::int64_t ring_end = 0;  ///< The position in the ring just after the piece.
  };

  [[nodiscard]] bool failed() const override { return dropping_; }
  std::uint64_t store(const Record& record, const ByteSource& source) override;
  void index(Record record) override;
  std::optional<HeldStep> finish(Header header, std::vector<Call> calls) override;

  /// Blocks until the ring buffer has `bytes` free, and returns their position.
  std::int64_t wait_for_room(std::int64_t bytes);
  void push(Item item);
  void write(Item& item);
  void drain();
  void stop();

  std::optional<FileWriter> file_;  ///< Used by the writer thread. Reset after a failure.
  std::exception_ptr failure_;      ///< Set by the writer thread.
  std::atomic<bool> dropping_ = false;

  std::int64_t capacity_;
  std::shared_ptr<std::byte> ring_;
  std::mutex mutex_;
  std::condition_variable has_work_;
  std::condition_variable has_room_;
  // The bytes in use lie between these two positions, modulo the ring's capacity.
  std::int64_t written_ = 0;
  std::int64_t queued_ = 0;
  std::vector<Item> queue_;
  bool urgent_ = false;  ///< The queue is worth waking the thread for.
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace ttrace
