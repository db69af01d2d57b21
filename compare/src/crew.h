#pragma once

#include <any>
#include <deque>

#include "held_values.h"
#include "ttrace/agree.h"
#include "ttrace/thread_pool.h"

namespace ttrace {

/// Who reads the values of a comparison: this process's threads, and the other members of its
/// communicator.
///
/// Every member takes the same decisions from the same tables, and only the passes over values are
/// shared out. Each pass ends with a collective that gives all members the same result. So code
/// that reads values must never depend on which member runs it.
class Crew {
 public:
  /// It serves the calling thread's comparisons for as long as it lives. 0 threads means the
  /// default. `held` has the values of the shards that are in no file.
  explicit Crew(int threads, Communicator& communicator = single_process(),
                HeldValues* held = nullptr);
  Crew(const Crew&) = delete;
  Crew& operator=(const Crew&) = delete;
  ~Crew();

  /// The calling thread's crew, or else that thread alone.
  [[nodiscard]] static Crew& current();

  [[nodiscard]] Communicator& communicator() const { return communicator_; }
  [[nodiscard]] HeldValues* held() const { return held_; }

  /// Begins a pass. Small ones go to another member each time.
  void next_pass() { ++passes_; }
  /// Whether task `index` of the pass's `count` falls to this member, if it is to go to one of
  /// `able`, or to anyone if that is empty. Neighbouring tasks go to the same member.
  [[nodiscard]] bool takes(std::size_t index, std::size_t count, std::span<const int> able) const;
  /// Runs tasks on the threads, unless the elements in all of them are too few to be worth it.
  void run(std::size_t count, std::int64_t elements, const std::function<void(std::size_t)>& task);

  /// The result of a recent pass with this key, or null. One module's output is the next one's
  /// input, so many passes come twice.
  [[nodiscard]] const std::any* recall(std::uint64_t key) const;
  void remember(std::uint64_t key, std::any result);

 private:
  Crew() : communicator_(single_process()), workers_(1), remembers_(false) {}

  Communicator& communicator_;
  HeldValues* held_ = nullptr;
  ThreadPool workers_;
  Crew* outer_ = nullptr;
  std::size_t passes_ = 0;
  /// A result holds only for files whose checksums the same comparison goes on to verify.
  bool remembers_ = true;
  std::deque<std::pair<std::uint64_t, std::any>> recent_;
};

}  // namespace ttrace
