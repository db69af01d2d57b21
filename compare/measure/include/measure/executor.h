#pragma once

#include <any>
#include <deque>

#include "graph/held_values.h"
#include "ttrace/agree.h"
#include "ttrace/thread_pool.h"

namespace ttrace {

/// Shares the passes over a comparison's values out to threads and processes.
///
/// Every process takes the same decisions from the same tables. Each pass ends with a collective
/// that gives all of them the same result, so no decision may depend on the process's rank.
class Executor {
 public:
  /// 0 threads means the default. `held` has the values of a live check.
  explicit Executor(int threads, Communicator& communicator = single_process(),
                    HeldValues* held = nullptr)
      : communicator_(communicator),
        held_(held),
        pool_(threads > 0 ? threads : default_threads()) {}

  [[nodiscard]] Communicator& communicator() const { return communicator_; }
  [[nodiscard]] HeldValues* held() const { return held_; }

  /// Begins a pass. Small passes go to the processes in turn.
  void next_pass() { ++passes_; }
  /// Whether this process runs task `index` of the pass's `count`. Only the ranks in `able` can, or
  /// all if that is empty. Neighbouring tasks go to the same process.
  [[nodiscard]] bool takes(std::size_t index, std::size_t count, std::span<const int> able) const;
  /// Runs tasks on the threads, unless they have too few elements in all to be worth it.
  void run(std::size_t count, std::int64_t elements, const std::function<void(std::size_t)>& task);

  /// The result of a recent pass with this key, or null. One module's output is the next one's
  /// input, so many passes come twice. Keys trust the checksums, which the caller must verify.
  [[nodiscard]] const std::any* recall(std::uint64_t key) const;
  void remember(std::uint64_t key, std::any result);

 private:
  Communicator& communicator_;
  HeldValues* held_;
  ThreadPool pool_;
  std::size_t passes_ = 0;
  std::deque<std::pair<std::uint64_t, std::any>> recent_;
};

}  // namespace ttrace
