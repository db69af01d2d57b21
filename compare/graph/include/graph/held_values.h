#pragma once

#include <map>

#include "ttrace/communicator.h"
#include "ttrace/held_step.h"
#include "ttrace/trace_file.h"

namespace ttrace {

/// The values that the ranks of a running job hold, known by their checksums. Every rank knows who
/// holds what, and gets a copy of another's values only if a comparison cannot do without.
class HeldValues {
 public:
  /// How many bytes of copies may stay for later use.
  static constexpr std::int64_t kMaxCopied = std::int64_t{128} << 20;

  /// Exchanges the tables of each rank's step and returns them by rank. A collective.
  [[nodiscard]] std::vector<TraceFile> add_step(HeldStep own, Communicator& communicator);

  /// Lets go of the step before the latest, which only the latest's comparison needs.
  void forget_earlier() { earlier_.clear(); }

  /// The ranks that have these very values, in order.
  [[nodiscard]] const std::vector<int>& holders(const RecordView& record) const;
  /// Null unless this rank holds the values or a copy.
  [[nodiscard]] const std::byte* find(const RecordView& record) const;
  /// Gives every rank a copy, unless all have one. A collective.
  void share(const RecordView& record);
  /// Drops the copies if they are too many. All ranks call it at the same points.
  void trim();

 private:
  using Key = std::pair<std::uint64_t, std::int64_t>;
  struct Held {
    std::vector<int> holders;
    std::shared_ptr<const std::byte> own;
  };

  [[nodiscard]] const Held& held(const RecordView& record) const;

  Communicator* communicator_ = nullptr;  ///< The latest step's.
  std::map<Key, Held> latest_;
  std::map<Key, Held> earlier_;
  std::map<Key, std::vector<std::byte>> copies_;  ///< Empty on a rank that holds the values.
  std::int64_t copied_ = 0;
};

}  // namespace ttrace
