// Runs a collective on twins. It waits exactly where the job does, so a race stays a race.
#include <ATen/ops/cat.h>

#include <torch/csrc/distributed/c10d/Work.hpp>

#include "twins/twin_call.h"

namespace ttrace::twins {
namespace {

using WorkPointer = c10::intrusive_ptr<c10d::Work>;

/// A twin as it is sent from one rank to another: the number of its real dtype, then its values.
at::Tensor message_of(const at::Tensor& real, const at::Tensor& wide) {
  return at::cat({wide.new_full({1}, static_cast<int>(real.scalar_type())), wide.flatten()});
}

/// A receiver that expects another dtype than was sent reads the bytes as its own.
void deliver(const at::Tensor& message, const Written& to) {
  const auto sent = static_cast<at::ScalarType>(message[0].item<int>());
  at::Tensor values = message.slice(0, 1);
  if (sent != to.real.scalar_type()) {
    const at::Tensor bytes = values.to(sent).view(at::kByte);
    values = to.real.flatten().clone();
    const auto size = std::min<std::int64_t>(bytes.numel(), values.numel() * values.element_size());
    values.view(at::kByte).narrow(0, 0, size).copy_(bytes.narrow(0, 0, size));
  }
  to.wide.copy_(values.view(to.wide.sizes()));
}

/// The tensor of a send or a receive, if it has a twin of real numbers.
at::Tensor point_to_point_tensor(const TwinCall& call) {
  if (call.traits.name != "c10d::send" && !call.traits.name.starts_with("c10d::recv")) return {};
  const auto tensors = call.arguments.front().toTensorVector();
  return tensors.size() == 1 && is_narrow(tensors[0]) && !tensors[0].is_complex() ? tensors[0]
                                                                                  : at::Tensor();
}

class Collective : public Transfer {
 public:
  /// `sent` has the twins that the backend reads, and keeps them alive.
  Collective(TwinCall call, torch::jit::Stack sent, WorkPointer work)
      : call_(std::move(call)),
        sent_(std::move(sent)),
        work_(std::move(work)),
        lineage_(call_.lineage()) {}

  /// The backend's results, as the job is to get them.
  [[nodiscard]] c10::IValue real_results(const c10::IValue& results) const {
    return point_to_point_tensor(call_).defined() && results.isList()
               ? call_.arguments.front()
               : call_.with_real_tensors(results);
  }
  [[nodiscard]] const TwinCall& call() const { return call_; }
  [[nodiscard]] c10d::Work& work() const { return *work_; }

  /// NCCL gives a collective inside a group no work of its own. By the time that the job reads
  /// the result, it has waited for the group.
  bool try_finish() override {
    if (work_ && !work_->isCompleted()) return false;
    finish();
    return true;
  }

  void finish() {
    std::call_once(finished_, [this] {
      const RealOpsGuard real_ops;
      TwinStore& store = call_.store;
      if (!call_.written.empty() && point_to_point_tensor(call_).defined())
        deliver(sent_.front().toTensorVector().front(), call_.written.front());
      for (const auto& [real, wide] : call_.written) {
        if (is_narrow(real) && real.sizes() == wide.sizes())
          store.round_back(real, wide, {.lineage = lineage_});
        wait_for_stream(real.device());  // Another stream may be the next to read it.
        store.end_transfer(real, this);
        // Such as a broadcast of the starting weights.
        if (!store.is_inside_step() && is_narrow(real)) store.forget_if_plain(real);
      }
    });
  }

 private:
  TwinCall call_;
  torch::jit::Stack sent_;
  WorkPointer work_;
  DType lineage_;
  std::once_flag finished_;
};

/// What the job gets in place of the backend's work.
class TwinWork : public c10d::Work {
 public:
  explicit TwinWork(std::shared_ptr<Collective> collective)
      : Work(-1, collective->work().retrieveOpType()), collective_(std::move(collective)) {}

  bool isCompleted() override { return collective_->try_finish(); }

  bool wait(std::chrono::milliseconds timeout) override {
    const bool done = inner().wait(timeout);
    if (done) collective_->finish();
    return done;
  }

  void synchronize() override {
    inner().synchronize();
    collective_->try_finish();
  }

  std::vector<at::Tensor> result() override {
    const c10::IValue results = inner().result();
    collective_->finish();
    return collective_->real_results(results).toTensorVector();
  }

  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    const auto future = inner().getFuture();
    return future->then(
        [collective = collective_](c10::ivalue::Future& done) {
          const c10::IValue results = done.value();
          collective->finish();
          return collective->real_results(results);
        },
        future->elementType());
  }

  bool isSuccess() const override { return inner().isSuccess(); }
  std::exception_ptr exception() const override { return inner().exception(); }
  int sourceRank() const override { return inner().sourceRank(); }
  void abort() override { inner().abort(); }
  float getDuration() const override { return inner().getDuration(); }
  std::uint64_t getSequencenumber() const override { return inner().getSequencenumber(); }

 private:
  [[nodiscard]] c10d::Work& inner() const { return collective_->work(); }

  std::shared_ptr<Collective> collective_;
};

}  // namespace

/// Every rank must send the same dtype, so this uses twins even outside a step.
torch::jit::Stack run_collective(TwinCall call) {
  torch::jit::Stack wide;
  {
    const RealOpsGuard real_ops;
    wide = call.wide_arguments();
    if (const at::Tensor real = point_to_point_tensor(call); real.defined())
      wide[0] = map_tensors(wide[0], [&](const at::Tensor& t) { return message_of(real, t); });
  }
  // Not under the guard, which the backend's threads would inherit, and the job's callbacks there.
  torch::jit::Stack results = call.run(wide);
  for (c10::IValue& result : results) result = call.with_real_tensors(result);
  const WorkPointer work = results.back().toCustomClass<c10d::Work>();
  const auto flag = call.op.schema().argumentIndexWithName("async_op");
  const bool is_done = !work && flag && !call.arguments.at(*flag).toBool();

  const auto collective = std::make_shared<Collective>(std::move(call), std::move(wide), work);
  for (const Written& written : collective->call().written)
    collective->call().store.begin_transfer(written.real, collective);
  if (is_done) collective->finish();
  if (work) results.back() = WorkPointer(c10::make_intrusive<TwinWork>(collective));
  return results;
}

}  // namespace ttrace::twins
