#include "ttrace/group_communicator.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/DeviceGuard.h>

#include <algorithm>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "ttrace/collector.h"
#include "ttrace/error.h"

namespace ttrace {
namespace {

/// Messages go through a device buffer of at most this size, to spare the job's memory.
constexpr std::size_t kStagedBytes = std::size_t{16} << 20;

class GroupCommunicator final : public Communicator {
 public:
  GroupCommunicator(c10::intrusive_ptr<c10d::ProcessGroup> group, c10::Device device,
                    std::chrono::milliseconds timeout)
      : group_(std::move(group)), device_(device), timeout_(timeout) {}

  [[nodiscard]] int rank() const override { return group_->getRank(); }
  [[nodiscard]] int size() const override { return group_->getSize(); }

  void all_reduce_sum(std::span<double> values) override {
    reduce(values, at::kDouble, c10d::ReduceOp::SUM);
  }

  void all_reduce_max(std::span<std::int64_t> values) override {
    reduce(values, at::kLong, c10d::ReduceOp::MAX);
  }

  void broadcast(std::span<std::byte> bytes, int root) override {
    c10d::BroadcastOptions options;
    options.rootRank = root;
    exchange(bytes, at::kByte, [&](auto& staged) { return group_->broadcast(staged, options); });
  }

 private:
  template <typename Value>
  void reduce(std::span<Value> values, at::ScalarType type, c10d::ReduceOp::RedOpType operation) {
    c10d::AllreduceOptions options;
    options.reduceOp = operation;
    exchange(values, type, [&](auto& staged) { return group_->allreduce(staged, options); });
  }

  /// The backend gets a copy even on the host: it may still write to it after a timeout.
  template <typename Value, typename Start>
  void exchange(std::span<Value> values, at::ScalarType type, Start start) {
    const UnobservedGuard unobserved;
    try {
      const c10::DeviceGuard on_device(device_);
      while (!values.empty()) {
        const auto part = values.first(std::min(values.size(), kStagedBytes / sizeof(Value)));
        const at::Tensor host = at::from_blob(part.data(), {std::ssize(part)}, type);
        std::vector staged{at::empty(host.sizes(), host.options().device(device_)).copy_(host)};
        start(staged)->wait(timeout_);
        host.copy_(staged.front());
        values = values.subspan(part.size());
      }
    } catch (const std::exception& failure) {
      const std::string_view text = failure.what();
      throw Error("the ranks lost touch while they compared a step",
                  {std::string(text.substr(0, text.find('\n')))},
                  "see whether a rank has died; if one is only slow, raise timeout=");
    }
  }

  c10::intrusive_ptr<c10d::ProcessGroup> group_;
  c10::Device device_;
  std::chrono::milliseconds timeout_;
};

}  // namespace

std::unique_ptr<Communicator> group_communicator(
    const c10::intrusive_ptr<c10d::ProcessGroup>& group, c10::Device device,
    std::chrono::milliseconds timeout) {
  return std::make_unique<GroupCommunicator>(group, device, timeout);
}

}  // namespace ttrace
