#pragma once

#include <map>
#include <mutex>
#include <thread>
#include <vector>

#include "ttrace/record.h"

namespace ttrace {

/// Keeps the tree of module calls of one step, and binds each to its microbatch. Thread-safe.
class CallLog {
 public:
  struct Entry {
    int row = 0;
    Call call;
  };

  /// Fills in the call's index, microbatch, parent and times.
  Entry enter(Call call);
  void leave(int row);
  /// Adds a mark or an op as a child of a call.
  Entry add_leaf(const Entry& parent, std::string_view name, std::string type);

  /// The innermost call that is under way on this thread.
  [[nodiscard]] std::optional<Entry> current() const;
  [[nodiscard]] std::optional<Entry> last_outermost() const;
  [[nodiscard]] std::vector<Call> calls() const;
  /// Forgets all calls, those that are under way included.
  void clear();

 private:
  /// The sequence numbers of the autograd nodes that an outermost call made.
  struct NodeRange {
    std::uint64_t thread = 0;
    std::uint64_t begin = 0;
    std::uint64_t end = UINT64_MAX;
    int row = 0;
  };

  /// A pipeline chunk's microbatch advances each time that its first module is called again.
  struct Chunk {
    std::string first_module;
    int microbatch = -1;
  };

  [[nodiscard]] const Call* origin_of_current_node() const;

  mutable std::mutex mutex_;
  std::vector<Call> calls_;
  std::vector<NodeRange> node_ranges_;
  std::map<int, Chunk> chunks_;
  std::map<std::thread::id, std::vector<int>> stacks_;
  std::map<std::tuple<std::string, int, int, bool>, int> counts_;
  std::int64_t clock_ = 0;
};

}  // namespace ttrace
