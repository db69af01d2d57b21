#include "ttrace/agree.h"

#include <fmt/format.h>

#include <optional>

#include "broadcast.h"
#include "ttrace/checksum.h"

namespace ttrace {
namespace {

class SingleProcess final : public Communicator {
 public:
  [[nodiscard]] int rank() const override { return 0; }
  [[nodiscard]] int size() const override { return 1; }
  void all_reduce_sum(std::span<double> /*values*/) override {}
  void all_reduce_max(std::span<std::int64_t> /*values*/) override {}
  void broadcast(std::span<std::byte> /*bytes*/, int /*root*/) override {}
};

}  // namespace

Communicator& single_process() {
  static SingleProcess communicator;
  return communicator;
}

void agree(Communicator& communicator, const std::function<void()>& work) {
  if (communicator.size() == 1) return work();
  std::optional<Problem> failure;
  try {
    work();
  } catch (const Error& error) {
    failure = error.problem();
  } catch (const std::exception& error) {
    failure = Problem{.summary = error.what()};
  }
  // One all-reduce finds the lowest rank that failed, and whether any rank succeeded.
  std::int64_t maxima[] = {failure ? communicator.size() - communicator.rank() : 0,
                           failure ? 0 : 1};
  communicator.all_reduce_max(maxima);
  if (maxima[0] == 0) return;
  const int first = communicator.size() - static_cast<int>(maxima[0]);
  Problem problem = failure.value_or(Problem{});
  broadcast_fields(communicator, first, problem.summary, problem.evidence, problem.help);
  if (maxima[1] > 0)
    problem.evidence.push_back(fmt::format("rank {} met this, but not every rank did", first));
  throw Error(std::move(problem));
}

void expect_same(Communicator& communicator, const std::string& seen, const std::string& what) {
  const auto hash = static_cast<std::int64_t>(checksum(std::as_bytes(std::span(seen))));
  std::int64_t extremes[] = {hash, ~hash};
  communicator.all_reduce_max(extremes);
  if (extremes[0] == ~extremes[1]) return;
  throw Error(fmt::format("the ranks do not all see the same {}", what), {},
              "give all ranks the same options, and folders that are shared between their nodes");
}

}  // namespace ttrace
