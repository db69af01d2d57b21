#pragma once

#include <algorithm>
#include <barrier>
#include <functional>
#include <thread>
#include <vector>

#include "ttrace/communicator.h"
#include "ttrace/report.h"

namespace ttrace::test {

/// A communicator of threads, for property tests that would be too slow over processes.
class ThreadCommunicator final : public Communicator {
 public:
  /// What `member` returns on each rank. `sent` counts the bytes that are broadcast.
  static std::vector<Report> run(int size, const std::function<Report(Communicator&)>& member,
                                 std::size_t* sent = nullptr) {
    Table table{std::barrier(size), std::vector<const void*>(size)};
    std::vector<Report> reports(size);
    {
      std::vector<std::jthread> threads;
      for (int rank = 0; rank < size; ++rank) {
        threads.emplace_back([&, rank] {
          ThreadCommunicator communicator(table, rank);
          reports[rank] = member(communicator);
        });
      }
    }
    if (sent != nullptr) *sent = table.sent;
    return reports;
  }

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return static_cast<int>(table_.offers.size()); }

  void all_reduce_sum(std::span<double> values) override {
    reduce(values, [](double a, double b, int) { return a + b; });
  }
  void all_reduce_max(std::span<std::int64_t> values) override {
    reduce(values, [](std::int64_t a, std::int64_t b, int) { return std::max(a, b); });
  }
  void broadcast(std::span<std::byte> bytes, int root) override {
    if (rank_ == root) table_.sent += bytes.size();
    reduce(bytes, [&](std::byte a, std::byte b, int from) { return from == root ? b : a; });
  }

 private:
  struct Table {
    std::barrier<> barrier;
    std::vector<const void*> offers;
    std::size_t sent = 0;
  };

  ThreadCommunicator(Table& table, int rank) : table_(table), rank_(rank) {}

  template <typename Item, typename Join>
  void reduce(std::span<Item> items, Join join) {
    const std::vector<Item> own(items.begin(), items.end());
    table_.offers[rank_] = &own;
    table_.barrier.arrive_and_wait();
    for (int from = 0; from < size(); ++from) {
      const auto& theirs = *static_cast<const std::vector<Item>*>(table_.offers[from]);
      if (theirs.size() != items.size()) throw std::logic_error("the members have parted ways");
      for (std::size_t i = 0; i < items.size(); ++i)
        items[i] = from == 0 ? theirs[i] : join(items[i], theirs[i], from);
    }
    table_.barrier.arrive_and_wait();
  }

  Table& table_;
  int rank_;
};

}  // namespace ttrace::test
