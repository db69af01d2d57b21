// The only code that sees MPI. `ttrace compare` loads it when mpirun has started it.
#include <mpi.h>

#include <algorithm>
#include <exception>

#include "ttrace/communicator.h"

namespace ttrace {
namespace {

/// MPI ends the whole job if a call fails.
class MpiCommunicator final : public Communicator {
 public:
  MpiCommunicator() {
    int provided = 0;
    MPI_Init_thread(nullptr, nullptr, MPI_THREAD_FUNNELED, &provided);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank_);
    MPI_Comm_size(MPI_COMM_WORLD, &size_);
  }

  ~MpiCommunicator() override {
    // A rank that fails alone must not wait here. When it exits, the launcher ends the others.
    if (std::uncaught_exceptions() > 0) return;
    MPI_Barrier(MPI_COMM_WORLD);
    MPI_Finalize();
  }

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return size_; }

  void all_reduce_sum(std::span<double> values) override {
    in_parts(values, [](void* data, int count) {
      MPI_Allreduce(MPI_IN_PLACE, data, count, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
    });
  }

  void all_reduce_max(std::span<std::int64_t> values) override {
    in_parts(values, [](void* data, int count) {
      MPI_Allreduce(MPI_IN_PLACE, data, count, MPI_INT64_T, MPI_MAX, MPI_COMM_WORLD);
    });
  }

  void broadcast(std::span<std::byte> bytes, int root) override {
    in_parts(bytes, [&](void* data, int count) {
      MPI_Bcast(data, count, MPI_BYTE, root, MPI_COMM_WORLD);
    });
  }

 private:
  /// MPI counts in `int`, and its buffers grow with the message.
  template <typename Item, typename Call>
  static void in_parts(std::span<Item> items, Call call) {
    constexpr std::size_t kMaxItems = 1 << 20;
    for (std::size_t at = 0; at < items.size(); at += kMaxItems)
      call(&items[at], static_cast<int>(std::min(kMaxItems, items.size() - at)));
  }

  int rank_ = 0;
  int size_ = 1;
};

}  // namespace
}  // namespace ttrace

extern "C" ttrace::Communicator* ttrace_join_mpi() { return new ttrace::MpiCommunicator; }
