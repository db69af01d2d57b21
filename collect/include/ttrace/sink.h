#pragma once

#include <functional>
#include <mutex>
#include <set>
#include <span>

#include "ttrace/checksum.h"
#include "ttrace/held_step.h"
#include "ttrace/store.h"

namespace ttrace {

/// Values are copied in pieces of this many bytes, and each is hashed while it is in the cache.
inline constexpr std::int64_t kPieceBytes = 16 * kChecksumBlock;

/// A tensor's bytes in row-major order. They are read only while `Sink::add` runs.
struct ByteSource {
  /// Set if they are contiguous in host memory.
  const std::byte* in_place = nullptr;
  /// Otherwise this produces them, from an offset that is a multiple of `kChecksumBlock`.
  std::function<void(std::int64_t offset, std::span<std::byte> out)> read;
};

/// Where one step's tensors go. Equal tensors are stored once. They are found by hashing their
/// bytes, because a kernel can change a tensor in place without bumping its version counter.
class Sink {
 public:
  Sink() = default;
  Sink(const Sink&) = delete;
  Sink& operator=(const Sink&) = delete;
  virtual ~Sink() = default;

  /// Thread-safe. The sink's own failures surface in `commit` and not here, so that a rank never
  /// leaves the others waiting in a collective. If the source throws, the record is not added.
  void add(Record record, const ByteSource& source);

  /// Finishes the step, and returns it if it was kept in memory. Throws `Error` if any of it could
  /// not be stored. Tensors that come later are dropped.
  std::optional<HeldStep> commit(Header header, std::vector<Call> calls);

 protected:
  /// Fills `out` with the bytes from `offset` on, and returns their term of the checksum. It is the
  /// copy that is hashed, because a collective may be writing to the original.
  static std::uint64_t copy_piece(const ByteSource& source, std::int64_t offset,
                                  std::span<std::byte> out);

 private:
  // These are called one at a time.
  [[nodiscard]] virtual bool failed() const = 0;
  /// Takes new values through `copy_piece`, and returns their checksum. `index` follows.
  virtual std::uint64_t store(const Record& record, const ByteSource& source) = 0;
  virtual void index(Record record) = 0;
  virtual std::optional<HeldStep> finish(Header header, std::vector<Call> calls) = 0;

  std::uint64_t hash(const ByteSource& source, std::int64_t begin, std::int64_t end);

  std::mutex adding_;
  bool committed_ = false;
  std::set<ValuesKey> stored_;
  std::set<ValuesKey> first_blocks_;  ///< The same keys, with only the first block's checksum.
  std::vector<std::byte> scratch_;
};

}  // namespace ttrace
