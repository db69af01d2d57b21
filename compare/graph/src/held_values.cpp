#include "graph/held_values.h"

#include <algorithm>
#include <utility>

namespace ttrace {

std::vector<TraceFile> HeldValues::add_step(HeldStep own, Communicator& communicator) {
  communicator_ = &communicator;
  earlier_ = std::exchange(latest_, {});
  copies_.clear();
  copied_ = 0;
  const auto pool = std::make_shared<RecordPool>();
  std::vector<TraceFile> files;
  for (int rank = 0; rank < communicator.size(); ++rank) {
    HeldStep other;
    HeldStep& step = rank == communicator.rank() ? own : other;
    broadcast_tables(communicator, rank, step);
    const auto& records = files.emplace_back(step.header, step.calls, step.records, pool).records();
    for (std::size_t i = 0; i < records.size(); ++i) {
      Held& entry = latest_[{records[i].checksum, records[i].bytes()}];
      if (!entry.holders.empty() && entry.holders.back() == rank) continue;
      entry.holders.push_back(rank);
      if (rank == communicator.rank()) entry.own = own.values.at(i);
    }
  }
  return files;
}

const HeldValues::Held& HeldValues::held(const RecordView& record) const {
  const Key key{record.checksum, record.bytes()};
  const auto found = latest_.find(key);
  return found != latest_.end() ? found->second : earlier_.at(key);
}

const std::vector<int>& HeldValues::holders(const RecordView& record) const {
  return held(record).holders;
}

const std::byte* HeldValues::find(const RecordView& record) const {
  if (const auto& own = held(record).own) return own.get();
  const auto copy = copies_.find({record.checksum, record.bytes()});
  return copy == copies_.end() ? nullptr : copy->second.data();
}

void HeldValues::share(const RecordView& record) {
  Communicator& communicator = *communicator_;
  const Held& source = held(record);
  if (std::ssize(source.holders) == communicator.size() || record.bytes() == 0) return;
  const auto [copy, added] = copies_.try_emplace({record.checksum, record.bytes()});
  if (!added) return;
  copied_ += record.bytes();
  const auto size = static_cast<std::size_t>(record.bytes());
  std::vector<std::byte> bytes(size);
  if (source.holders.front() == communicator.rank())
    std::copy_n(source.own.get(), size, bytes.begin());
  communicator.broadcast(bytes, source.holders.front());
  if (!source.own) copy->second = std::move(bytes);
}

void HeldValues::trim() {
  if (copied_ <= kMaxCopied) return;
  copies_.clear();
  copied_ = 0;
}

}  // namespace ttrace
