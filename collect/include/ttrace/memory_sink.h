#pragma once

#include "ttrace/sink.h"

namespace ttrace {

/// Keeps a step in host memory, for the live check. Past `max_bytes` of values it frees them all,
/// and `commit` throws.
class MemorySink final : public Sink {
 public:
  explicit MemorySink(std::int64_t max_bytes) : max_bytes_(max_bytes) {}

 private:
  [[nodiscard]] bool failed() const override { return !failure_.empty(); }
  std::uint64_t store(const Record& record, const ByteSource& source) override;
  void index(Record record) override;
  std::optional<HeldStep> finish(Header header, std::vector<Call> calls) override;

  std::int64_t max_bytes_;
  std::int64_t bytes_ = 0;
  std::string failure_;
  HeldStep step_;
  std::map<ValuesKey, std::shared_ptr<const std::byte>> values_;
  std::shared_ptr<std::byte> latest_;
};

}  // namespace ttrace
